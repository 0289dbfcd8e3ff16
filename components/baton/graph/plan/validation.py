"""All that can be found wrong with a graph without a network, a model or an engine."""

from collections.abc import Mapping

from baton.graph.plan.compatibility import check_compatible
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.launch_plan import LaunchPlan, make_plan
from baton.graph.spec.graph import Graph
from baton.graph.spec.problems import Problems


def validate_graph(
    graph: Graph, hardware: Hardware | None, environ: Mapping[str, str]
) -> LaunchPlan:
    """`hardware` counts only for a graph without nodes. The plan is not one to launch."""
    plan = make_plan(graph, hardware, environ, dry_run=True)
    problems = Problems()
    with problems.noted():
        check_compatible(plan)
    _check_roles(plan, problems)
    problems.raise_any()
    return plan


def _check_roles(plan: LaunchPlan, problems: Problems) -> None:
    """Workers that would start, and then never get a request."""
    next_roles = {"prefill": ("decode",), "encode": ("decode", "aggregated")}
    present = {(worker.served_model_name, str(worker.role)) for worker in plan.workers}
    for launch in plan.launches:
        if not launch.worker or launch.role not in next_roles:
            continue
        model, roles = launch.worker.served_model_name, next_roles[launch.role]
        if not any((model, role) in present for role in roles):
            problems.append(
                f"{plan.graph.place('workers', launch.group, 'role')}: {launch.group}: no "
                f"{' or '.join(roles)} worker of {model} would take over from these {launch.role} "
                "workers; add one, or remove this group"
            )
