"""Which workers a graph can do without, by the roles that they have now. Pure."""

from collections.abc import Collection, Sequence

from baton.errors import BatonError
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan
from baton.runtime.members import Member
from baton.settings.engine_choice import EngineName
from baton.settings.worker import DECODING_ROLES


def check_removable(plan: LaunchPlan, members: Sequence[Member], names: Collection[str]) -> None:
    engines = {launch.name: _engine(plan, launch) for launch in plan.launches if launch.worker}
    models = {launch.name: launch.model for launch in plan.launches}
    for worker in (member for member in members if member.name in names):
        left = [other for other in _other_workers(plan, members, worker) if other.name not in names]
        roles, model = {other.role for other in left}, models[worker.name]
        if worker.role in DECODING_ROLES and roles.isdisjoint(DECODING_ROLES):
            raise BatonError(
                f"without {worker.name}, no worker would be left to decode for {model}; "
                "to stop the graph, use `baton down`"
            )
        # Only the built-in engine is sure to compute any prompt as a decode worker.
        decode_engines = {engines[other.name] for other in left if other.role == "decode"}
        if worker.role == "prefill" and "prefill" not in roles and decode_engines - {"builtin"}:
            raise BatonError(
                f"without {worker.name}, no worker would be left to prefill for {model}"
            )


def needs_stand_in(plan: LaunchPlan, members: Sequence[Member], worker: Member) -> bool:
    """Also for prefill: requests fail for a moment when a model gets its first such worker."""
    others = _other_workers(plan, members, worker)
    return worker.state == "ready" and all(member.role != worker.role for member in others)


def _engine(plan: LaunchPlan, launch: Launch) -> EngineName:
    assert launch.worker
    was_probed = plan.context.runs_here(launch.node)
    return "trtllm" if launch.expects_trtllm and not was_probed else launch.worker.engine


def _other_workers(plan: LaunchPlan, members: Sequence[Member], worker: Member) -> list[Member]:
    """The graph's other workers that serve the same model now."""
    models = {launch.name: launch.model for launch in plan.launches}
    return [
        member
        for member in members
        if member.name != worker.name
        and member.state == "ready"
        and models.get(member.name) == models[worker.name]
    ]
