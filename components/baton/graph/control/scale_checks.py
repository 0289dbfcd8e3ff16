"""Which workers a graph can do without, by the roles that they have now. Pure."""

from collections.abc import Collection, Sequence

from baton.errors import BatonError
from baton.graph.plan.launch_plan import Plan
from baton.graph.supervisor.readiness import ANSWERING_ROLES
from baton.runtime.members import Member


def check_removable(plan: Plan, members: Sequence[Member], names: Collection[str]) -> None:
    engines = {each.name: each.worker.engine for each in plan.everywhere if each.worker}
    for worker in (member for member in members if member.name in names):
        left = [each for each in _fellows(plan, members, worker) if each.name not in names]
        if worker.role in ANSWERING_ROLES and not any(e.role in ANSWERING_ROLES for e in left):
            raise BatonError(
                f"without {worker.name}, no worker would be left to decode; "
                "to stop the graph, use `baton down`"
            )
        # Only the built-in engine is sure to compute any prompt as a decode worker.
        is_needed = any(each.role == "decode" and engines[each.name] != "builtin" for each in left)
        if worker.role == "prefill" and is_needed and not any(e.role == "prefill" for e in left):
            raise BatonError(f"without {worker.name}, no worker would be left to prefill")


def needs_stand_in(plan: Plan, members: Sequence[Member], worker: Member) -> bool:
    """Also for prefill: requests fail for a moment when a model gets its first such worker."""
    others = _fellows(plan, members, worker)
    return worker.state == "ready" and all(each.role != worker.role for each in others)


def _fellows(plan: Plan, members: Sequence[Member], worker: Member) -> list[Member]:
    """The graph's other workers that serve the same model now."""
    models = {each.name: each.worker.served_model_name for each in plan.everywhere if each.worker}
    return [
        each
        for each in members
        if each.name != worker.name
        and each.state == "ready"
        and models.get(each.name) == models[worker.name]
    ]
