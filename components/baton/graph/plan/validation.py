"""All that can be found wrong with a graph without a network, a model or an engine."""

from collections.abc import Mapping

from baton.graph.plan.compatibility import check_compatible
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.launch_plan import LaunchPlan, make_plan
from baton.graph.plan.served_models import check_served, stranded
from baton.graph.spec.graph import Graph
from baton.graph.spec.problems import Problems


def validate_graph(
    graph: Graph, hardware: Hardware | None, environ: Mapping[str, str]
) -> LaunchPlan:
    """`hardware` counts only for a graph without nodes. The plan is not one to launch."""
    plan = make_plan(graph, hardware, environ, dry_run=True)
    check_served(plan)  # first, or `stranded` would repeat what it finds
    problems = Problems()
    with problems.noted():
        check_compatible(plan)
    problems += stranded(plan, plan.launches)
    problems.raise_any()
    return plan
