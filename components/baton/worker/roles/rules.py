"""Whether a worker may take another role, and at which endpoint. Pure."""

from collections.abc import Mapping, Sequence

from baton.worker.roles.profile import Profile, differences


def first_endpoint(own: Profile, peers: Sequence[Profile]) -> str:
    """For a worker that was given none: its usual one, unless changes of role rule that out."""
    for peer in peers:
        if _is_rival(own, peer):
            return peer.endpoint
    if any(peer.endpoint == own.endpoint and peer.role != own.role for peer in peers):
        return endpoint_for(own.role, {own.endpoint: own.role}, peers)
    return own.endpoint


def endpoint_for(role: str, own: Mapping[str, str], peers: Sequence[Profile]) -> str:
    """Dynamo wants one role at an endpoint, and all prefill, or decode, workers at the same one.

    `own` has the endpoints at which this worker has served, starting with the first.
    """
    namespace = next(iter(own)).partition(".")[0]
    taken = {peer.endpoint for peer in peers if peer.role != role}
    taken.update(endpoint for endpoint, held in own.items() if held != role)
    # A decode worker that starts later will come to `backend`.
    usual = ("backend", "decode") if role == "decode" else (role,)
    candidates = [
        *(peer.endpoint for peer in peers if peer.role == role),
        *(endpoint for endpoint, held in own.items() if held == role),
        *(f"{namespace}.{component}.generate" for component in usual),
    ]
    free = (endpoint for endpoint in candidates if endpoint not in taken)
    return next(free, f"{namespace}.baton-{role}.generate")


def change_problem(old: Profile, new: Profile, peers: Sequence[Profile]) -> str | None:
    """`peers` are the other workers of the model that answered and are not draining."""
    ready = [peer for peer in peers if peer.state == "ready"]
    if problem := _loss([old, *ready], [new, *ready]):
        return problem
    for peer in peers:
        if peer.endpoint == new.endpoint and (found := differences(new.card, peer.card)):
            return f"Dynamo would send it no traffic beside the other {new.role} workers: {found}"
        if _is_rival(new, peer):
            return (
                f"the other {new.role} workers are at {peer.endpoint}, where this one has served "
                "in another role; restart it in the new one"
            )
    return None


def stop_problem(own: Profile, peers: Sequence[Profile]) -> str | None:
    """Why the model cannot do without this worker."""
    ready = [peer for peer in peers if peer.state == "ready"]
    return _loss([own, *ready], ready)


def strands_prefills(old_role: str, new_role: str, peers: Sequence[Profile]) -> bool:
    """Whether the change leaves prefill workers with no decode worker to hand over to."""
    roles = {new_role, *(peer.role for peer in peers if peer.state == "ready")}
    return old_role == "decode" and "prefill" in roles and "decode" not in roles


def _loss(before: Sequence[Profile], after: Sequence[Profile]) -> str | None:
    if not any(worker.answers for worker in after) and any(worker.answers for worker in before):
        return "it is the last worker that can decode; give another that role first"
    if _lacks_prefill(after) and not _lacks_prefill(before):
        return (
            "that would leave no prefill worker, and a decode worker whose engine cannot compute "
            "a prompt as long as its context"
        )
    return None


def _is_rival(own: Profile, peer: Profile) -> bool:
    """Dynamo serves no request while prefill, or decode, workers are at two endpoints."""
    is_same_role = own.role == peer.role and own.role in ("prefill", "decode")
    return is_same_role and own.endpoint != peer.endpoint


def _lacks_prefill(workers: Sequence[Profile]) -> bool:
    needed = any(worker.role == "decode" and not worker.card["serving alone"] for worker in workers)
    return needed and not any(worker.role == "prefill" for worker in workers)
