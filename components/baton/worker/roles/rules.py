"""Whether a worker may take another role, and at which endpoint. Pure."""

from collections.abc import Mapping, Sequence

from baton.worker.roles.profile import WorkerProfile, differences


def first_endpoint(own: WorkerProfile, others: Sequence[WorkerProfile]) -> str:
    """For a worker that was given none: its usual one, unless changes of role rule that out."""
    for other in others:
        if _is_at_second_endpoint(own, other):
            return other.endpoint
    if any(other.endpoint == own.endpoint and other.role != own.role for other in others):
        return endpoint_for(own.role, {own.endpoint: own.role}, others)
    return own.endpoint


def endpoint_for(role: str, own: Mapping[str, str], others: Sequence[WorkerProfile]) -> str:
    """Dynamo wants one role at an endpoint, and all prefill, or decode, workers at the same one.

    `own` has the endpoints at which this worker has served, starting with the first.
    """
    namespace = next(iter(own)).partition(".")[0]
    taken = {other.endpoint for other in others if other.role != role}
    taken.update(endpoint for endpoint, held in own.items() if held != role)
    # A decode worker that starts later will come to `backend`.
    usual = ("backend", "decode") if role == "decode" else (role,)
    candidates = [
        *(other.endpoint for other in others if other.role == role),
        *(endpoint for endpoint, held in own.items() if held == role),
        *(f"{namespace}.{component}.generate" for component in usual),
    ]
    free = (endpoint for endpoint in candidates if endpoint not in taken)
    return next(free, f"{namespace}.baton-{role}.generate")


def change_problem(
    old: WorkerProfile, new: WorkerProfile, others: Sequence[WorkerProfile]
) -> str | None:
    """`others` are the other workers of the model that answered and are not draining."""
    ready = [other for other in others if other.state == "ready"]
    if problem := _lost_service([old, *ready], [new, *ready]):
        return problem
    for other in others:
        if other.endpoint == new.endpoint and (found := differences(new.card, other.card)):
            return f"Dynamo would send it no traffic beside the other {new.role} workers: {found}"
        if _is_at_second_endpoint(new, other):
            return (
                f"the other {new.role} workers are at {other.endpoint}, where this one has served "
                "in another role; restart it in the new one"
            )
    return None


def stop_problem(own: WorkerProfile, others: Sequence[WorkerProfile]) -> str | None:
    """Why the model cannot do without this worker."""
    ready = [other for other in others if other.state == "ready"]
    return _lost_service([own, *ready], ready)


def strands_prefills(old_role: str, new_role: str, others: Sequence[WorkerProfile]) -> bool:
    """Whether the change leaves prefill workers with no decode worker to hand over to."""
    roles = {new_role, *(other.role for other in others if other.state == "ready")}
    return old_role == "decode" and "prefill" in roles and "decode" not in roles


def _lost_service(before: Sequence[WorkerProfile], after: Sequence[WorkerProfile]) -> str | None:
    if not any(worker.answers for worker in after) and any(worker.answers for worker in before):
        model = before[0].model_name
        return f"it is the last worker that can decode for {model}; give another that role first"
    if _lacks_prefill(after) and not _lacks_prefill(before):
        return (
            f"that would leave no prefill worker for {after[0].model_name}, and a decode worker "
            "whose engine cannot compute a prompt as long as its context"
        )
    return None


def _is_at_second_endpoint(own: WorkerProfile, other: WorkerProfile) -> bool:
    """Dynamo serves no request while prefill, or decode, workers are at two endpoints."""
    is_same_role = own.role == other.role and own.role in ("prefill", "decode")
    return is_same_role and own.endpoint != other.endpoint


def _lacks_prefill(workers: Sequence[WorkerProfile]) -> bool:
    needed = any(worker.role == "decode" and not worker.card["serving alone"] for worker in workers)
    return needed and not any(worker.role == "prefill" for worker in workers)
