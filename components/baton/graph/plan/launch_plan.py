"""From a graph to the command line and environment of each of its processes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from baton.errors import BatonError
from baton.frontend.settings import FrontendSettings
from baton.graph.plan import front_launches
from baton.graph.plan.conflicts import check_addresses, check_clashes
from baton.graph.plan.context import Site
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.launch import Launch
from baton.graph.plan.worker_launches import worker_launches
from baton.graph.spec.graph import MAX_REPLICAS, Graph, Node
from baton.graph.spec.problems import Problems
from baton.settings.resolve import ResolvedWorker
from baton.settings.schema.suggestions import suggestion

__all__ = ["Launch", "Plan", "make_plan", "rescale"]


@dataclass(frozen=True)
class Plan:
    site: Site
    everywhere: tuple[Launch, ...]  # on all nodes
    frontends: dict[str, FrontendSettings]  # by the name of the launch, on all nodes

    @property
    def graph(self) -> Graph:
        return self.site.graph

    @property
    def name(self) -> str:
        return self.graph.name

    @property
    def node(self) -> Node | None:
        return self.site.node

    @property
    def launches(self) -> tuple[Launch, ...]:
        """Those of `node`. Without one, all."""
        node = self.node
        return tuple(each for each in self.everywhere if node is None or each.node == node.name)

    @property
    def frontend(self) -> FrontendSettings:
        """This node's first, or else the graph's."""
        launches = (*self.launches, *self.everywhere)
        return next(self.frontends[each.name] for each in launches if each.role == "frontend")

    @property
    def workers(self) -> tuple[ResolvedWorker, ...]:
        """One for each replica, on all nodes."""
        return tuple(each.worker for each in self.everywhere if each.worker)


def make_plan(
    graph: Graph,
    hardware: Hardware | None,
    environ: Mapping[str, str],
    *,
    model: str | None = None,
    port: int | None = None,
    node: str | None = None,
    dry: bool = False,
) -> Plan:
    """Raises for whatever a process would refuse. `model` and `port` overrule the graph's.

    `hardware` is that of `node` or, if the graph has no nodes, of its one machine. Every other
    machine is planned from the graph alone. A `dry` plan probes no engine and needs no secret.
    """
    if node is not None and node not in graph.nodes:
        hint = suggestion(node, graph.nodes) or "; it names none"
        raise BatonError(f"{graph.place('nodes')}: the graph has no node {node!r}{hint}")
    site = Site(graph, hardware, dict(environ), graph.nodes[node] if node else None, model, dry)
    site.model_argv()
    problems = Problems()
    site.check_gpus(problems)
    check_addresses(site, problems)
    replicas = {group.name: range(group.replicas) for group in graph.groups}
    workers = worker_launches(site, replicas, (), problems)
    frontends = front_launches.frontend_launches(site, workers, port, problems)
    fronts = [launch for launch, _ in frontends]
    gateways = front_launches.gateway_launches(site, fronts, problems)
    launches = (*fronts, *workers, *gateways, *front_launches.balancer_launches(site, problems))
    _check(site, launches, problems)
    return Plan(site, launches, {launch.name: settings for launch, settings in frontends})


def rescale(plan: Plan, group: str, replicas: int) -> Plan:
    """The same plan with more or fewer workers in `group`. The launches that stay do not change."""
    names = [each.name for each in plan.graph.groups]
    if group not in names:
        raise BatonError(f"the graph has no group {group!r}{suggestion(group, names)}")
    if not 0 <= replicas <= MAX_REPLICAS:
        raise BatonError(f"a group has 0 to {MAX_REPLICAS} workers, not {replicas}")
    own = [each.name for each in plan.everywhere if each.worker and each.group == group]
    kept = [each for each in plan.everywhere if each.name not in own[replicas:]]
    problems, added = Problems(), list[Launch]()
    if replicas > len(own):
        running = [each for each in kept if each.worker]
        added = worker_launches(plan.site, {group: range(len(own), replicas)}, running, problems)
    _check(plan.site, (*kept, *added), problems)
    return replace(plan, everywhere=(*kept, *added))


def _check(site: Site, launches: Sequence[Launch], problems: Problems) -> None:
    check_clashes(site, launches, problems)
    for launch in (each for each in launches if site.runs_here(each.node)):
        problems += [secret.problem for secret in launch.secrets.values() if secret.problem]
    problems.raise_any()
