"""From a graph to the command line and environment of each of its processes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from baton.errors import BatonError
from baton.frontend.settings import FrontendSettings
from baton.graph.plan.conflicts import check_conflicts
from baton.graph.plan.context import PlanContext
from baton.graph.plan.front_launches import balancer_launches, frontend_launches, gateway_launches
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.host_memory import check_host_caches
from baton.graph.plan.launch import Launch
from baton.graph.plan.namespaces import with_suffixes
from baton.graph.plan.reachability import check_addresses
from baton.graph.plan.worker_launches import worker_launches
from baton.graph.spec.graph import MAX_REPLICAS, Graph, Node
from baton.graph.spec.problems import Problems
from baton.settings.resolve import ResolvedWorker
from baton.settings.schema.suggestions import suggestion


@dataclass(frozen=True)
class LaunchPlan:
    context: PlanContext
    launches: tuple[Launch, ...]  # on all nodes
    frontends: dict[str, FrontendSettings]  # by the name of the launch, on all nodes

    @property
    def graph(self) -> Graph:
        return self.context.graph

    @property
    def name(self) -> str:
        return self.graph.name

    @property
    def node(self) -> Node | None:
        return self.context.node

    @property
    def node_name(self) -> str | None:
        return self.context.node_name

    @property
    def suffixes(self) -> dict[str, str]:
        """The suffix of each served name's namespace, in the order of the file. "" is none."""
        return dict(self.context.suffixes)

    @property
    def local_launches(self) -> tuple[Launch, ...]:
        """The launches of `node`, or all of them if there is no `node`."""
        return tuple(launch for launch in self.launches if self.node_name in (None, launch.node))

    @property
    def frontend(self) -> FrontendSettings:
        return self.frontends[self.nearest("frontend")[0].name]

    @property
    def workers(self) -> tuple[ResolvedWorker, ...]:
        """One for each replica, on all nodes."""
        return tuple(launch.worker for launch in self.launches if launch.worker)

    def nearest(self, role: str) -> list[Launch]:
        """This node's launches of a role, or those of the other nodes if it has none."""
        local = [launch for launch in self.local_launches if launch.role == role]
        return local or [launch for launch in self.launches if launch.role == role]

    def worker_names(self, group: str) -> list[str]:
        return [launch.name for launch in self.launches if launch.worker and launch.group == group]


def make_plan(
    graph: Graph,
    hardware: Hardware | None,
    environ: Mapping[str, str],
    *,
    model: str | None = None,
    port: int | None = None,
    node: str | None = None,
    dry_run: bool = False,
    suffixes: Mapping[str, str] | None = None,
) -> LaunchPlan:
    """Raises for whatever a process would refuse. `model` and `port` overrule the graph's.

    `hardware` is that of `node` or, if the graph has no nodes, of its one machine. Every other
    machine is planned from the graph alone. A dry run probes no engine and needs no secret.
    `suffixes` overrules the suffix of a served name's namespace, and "" stands for none.
    """
    context = PlanContext(graph, hardware, dict(environ), find_node(graph, node), model, dry_run)
    for group in graph.groups:
        context.model_argv(group)  # raises if it has no model
    context = with_suffixes(context, suffixes)
    problems = Problems()
    context.check_gpus(problems)
    replicas = {group.name: range(group.replicas) for group in graph.groups}
    workers = worker_launches(context, replicas, (), problems)
    frontends = frontend_launches(context, workers, port, problems)
    fronts = [launch for launch, _ in frontends]
    gateways = gateway_launches(context, fronts, problems)
    launches = (*fronts, *workers, *gateways, *balancer_launches(context, problems))
    check_addresses(context, launches, problems)
    _check(context, launches, problems)
    return LaunchPlan(context, launches, {launch.name: settings for launch, settings in frontends})


def find_node(graph: Graph, name: str | None) -> Node | None:
    if name is not None and name not in graph.nodes:
        hint = suggestion(name, graph.nodes) or "; it names none"
        raise BatonError(f"{graph.place('nodes')}: the graph has no node {name!r}{hint}")
    return graph.nodes[name] if name else None


def rescale(plan: LaunchPlan, group: str, replicas: int) -> LaunchPlan:
    """The same plan with more or fewer workers in `group`. The launches that stay do not change."""
    names = [known.name for known in plan.graph.groups]
    if group not in names:
        raise BatonError(f"the graph has no group {group!r}{suggestion(group, names)}")
    if not 0 <= replicas <= MAX_REPLICAS:
        raise BatonError(f"a group has 0 to {MAX_REPLICAS} workers, not {replicas}")
    own = plan.worker_names(group)
    kept = [launch for launch in plan.launches if launch.name not in own[replicas:]]
    problems, added = Problems(), list[Launch]()
    if replicas > len(own):
        running = [launch for launch in kept if launch.worker]
        new = {group: range(len(own), replicas)}
        added = worker_launches(plan.context, new, running, problems)
    _check(plan.context, (*kept, *added), problems)
    return replace(plan, launches=(*kept, *added))


def with_sizes(plan: LaunchPlan, sizes: Mapping[str, int]) -> LaunchPlan:
    for group, replicas in sizes.items():
        plan = rescale(plan, group, replicas)
    return plan


def _check(context: PlanContext, launches: Sequence[Launch], problems: Problems) -> None:
    check_conflicts(context, launches, problems)
    check_host_caches(context, launches, problems)
    for launch in launches:
        if context.runs_here(launch.node):
            problems += [secret.problem for secret in launch.secrets.values() if secret.problem]
    problems.raise_any()
