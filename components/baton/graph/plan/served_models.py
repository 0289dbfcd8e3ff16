"""Finds models of a graph that would start, and then get no request or answer none."""

from collections.abc import Iterator, Sequence

from baton.errors import BatonError
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.plan.namespaces import groups_by_model, serves
from baton.graph.spec.problems import Problems

_NEXT_ROLES = {"prefill": ("decode",), "encode": ("decode", "aggregated")}


def check_served(plan: LaunchPlan) -> None:
    problems = Problems()
    problems += _unanswered(plan)
    if len(plan.suffixes) > 1:
        problems += _shared_endpoints(plan)
        problems += _out_of_sight(plan)
    problems.raise_any()


def check_suffixes_served(plan: LaunchPlan) -> None:
    """New weights get a suffix even as a graph's only model, whose frontend may not expect one."""
    for launch in plan.launches:
        if (
            launch.worker
            and launch.suffix
            and not serves(plan.frontend, launch.worker.settings.namespace)
        ):
            raise BatonError(
                f"the new workers of {launch.model} need a namespace of their own, which the "
                f"frontend would not serve; set `namespace-prefix: {plan.frontend.namespace}` "
                "under `frontend`"
            )


def stranded(plan: LaunchPlan, launches: Sequence[Launch]) -> Iterator[str]:
    """Workers with none to take over from them."""
    present = {(launch.model, launch.role) for launch in launches}
    for launch in launches:
        roles = _NEXT_ROLES.get(launch.role, ())
        if roles and not any((launch.model, role) in present for role in roles):
            yield (
                f"{plan.graph.place('workers', launch.group, 'role')}: {launch.group}: no "
                f"{' or '.join(roles)} worker of {launch.model} would take over from these "
                f"{launch.role} workers; add one, or remove this group"
            )


def _unanswered(plan: LaunchPlan) -> Iterator[str]:
    for model, groups in groups_by_model(plan.context).items():
        own = [launch for launch in plan.launches if launch.model == model]
        if own and all(launch.role in _NEXT_ROLES for launch in own):
            yield from stranded(plan, own)
        # Another name for the graph's own model may wait for `baton scale` to give it workers.
        elif not own and not all(_is_alias(plan, model, group.model) for group in groups):
            group = groups[0].name
            yield (
                f"{plan.graph.place('workers', group, 'replicas')}: {group}: no worker of {model} "
                "could answer; give it a decode or aggregated one, or remove its groups"
            )


def _is_alias(plan: LaunchPlan, name: str, own_model: str | None) -> bool:
    return own_model is None and name != (plan.context.model or plan.graph.model)


def _shared_endpoints(plan: LaunchPlan) -> Iterator[str]:
    owners: dict[str, Launch] = {}
    for launch in plan.launches:
        if launch.worker is None:
            continue
        owner = owners.setdefault(launch.worker.endpoint, launch)
        if owner.model != launch.model:
            yield (
                f"{plan.graph.place('workers', launch.group)}: {launch.group}: it would serve "
                f"{launch.model} at dyn://{launch.worker.endpoint}, where {owner.group} serves "
                f"{owner.model}. Dynamo takes one model at an endpoint; remove `namespace` and "
                "`endpoint` from the groups of one model, or give it others"
            )


def _out_of_sight(plan: LaunchPlan) -> Iterator[str]:
    for launch in plan.launches:
        # An encoder is called by other workers, and not by a frontend.
        if launch.worker is None or launch.role == "encode":
            continue
        settings = launch.worker.settings
        for frontend in plan.frontends.values():
            if settings.endpoint_types != "none" and not serves(frontend, settings.namespace):
                yield (
                    f"{plan.graph.place('workers', launch.group)}: {launch.group}: it would serve "
                    f"{launch.model} in the namespace {settings.namespace}, but the frontend sees "
                    f"only those that begin with {frontend.namespace_prefix}; change the "
                    "frontend's `namespace-prefix`, or set DYN_NAMESPACE under the graph's `env`"
                )
