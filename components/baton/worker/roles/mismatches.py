"""What follows when two workers of one model differ. Pure."""

from typing import Any

from baton.errors import BatonError
from baton.worker.roles.profile import WorkerProfile, differences


def check_routable(own: WorkerProfile, other: WorkerProfile, worker_id: int) -> None:
    if other.endpoint == own.endpoint and (found := differences(own.card, other.card)):
        raise BatonError(
            f"Dynamo would send this worker no traffic, as it differs from the {other.role} worker "
            f"{worker_id} on {own.endpoint}: {found}. Make them equal, or give this one another "
            "--namespace"
        )


def mismatch_warning(own: WorkerProfile, other: WorkerProfile, worker_id: int) -> str | None:
    """Any two roles count, since migration and changes of role move requests between them."""
    has_encoder = "encode" in (own.role, other.role)
    ours, theirs = own.handoff, other.handoff
    if not has_encoder and (own.numerics.get("exact") or other.numerics.get("exact")):
        ours, theirs = ours | _numerics(own), theirs | _numerics(other)
    if not (found := differences(ours, theirs)):
        return None
    if differences(own.handoff, other.handoff):
        moved = "embeddings" if has_encoder else "KV cache"
        effect = f"No {moved} will move between them, and their answers may differ"
    else:
        effect = (
            "Both serve, but a request's tokens and logprobs may depend on which of them computes "
            "it. Exact numerics need the same kind of device, software and parallel sizes"
        )
    return f"This worker differs from the {other.role} worker {worker_id}: {found}. {effect}."


def _numerics(worker: WorkerProfile) -> dict[str, Any]:
    """A worker that reports none, such as one of an earlier release, promises nothing."""
    fields = dict(worker.numerics)
    return {"numerics": "exact" if fields.pop("exact", False) else "fast"} | fields
