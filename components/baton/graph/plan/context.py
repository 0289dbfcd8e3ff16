"""What a plan may know of the machines that a graph runs on."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.errors import BatonError
from baton.graph.plan.hardware import Hardware, listed_gpus
from baton.graph.spec.graph import Graph, Group, Node, Secret
from baton.graph.spec.problems import Problems


@dataclass(frozen=True)
class Environment:
    """What a graph adds to the variables of one process."""

    values: dict[str, str] = field(repr=False)  # with the secrets' values
    secrets: dict[str, Secret]

    def overridden_by(
        self, public: Mapping[str, str], secrets: Mapping[str, Secret]
    ) -> "Environment":
        kept = {name: secret for name, secret in self.secrets.items() if name not in public}
        values = {name: value for name, value in self.values.items() if name not in secrets}
        known = {name: secret.value for name, secret in secrets.items() if secret.value is not None}
        return Environment(values | dict(public) | known, kept | dict(secrets))


@dataclass(frozen=True)
class PlanContext:
    """`hardware` is this machine's, which is `node` or, in a graph without nodes, the only one."""

    graph: Graph
    hardware: Hardware | None
    environ: Mapping[str, str] = field(repr=False)
    node: Node | None = None
    model: str | None = None  # in place of the graph's
    dry_run: bool = False  # nothing will start, so no engine is probed and no secret is needed
    suffixes: Mapping[str, str] = field(default_factory=dict)  # of each served name's namespace

    @property
    def node_name(self) -> str | None:
        return self.node.name if self.node else None

    def is_here(self, node: str | None) -> bool:
        return self.hardware is not None and node == self.node_name

    def runs_here(self, node: str | None) -> bool:
        return self.is_here(node) and not self.dry_run

    def shares_machine(self, node: str | None) -> bool:
        """Whether it is this node, or another at the same address, as when a graph is tried out."""
        if self.node is None or node is None:
            return self.is_here(node)
        return self.hardware is not None and self.graph.nodes[node].address == self.node.address

    def nodes_sharing_gpus(self, node: str | None) -> list[str | None]:
        """The nodes whose workers draw on the same GPUs as those of `node`."""
        if node is None or not self.is_here(node):
            return [node]

        def choice(name: str) -> object:
            visible = self.environment(name).values.get("CUDA_VISIBLE_DEVICES")
            return self.graph.nodes[name].gpus, visible

        others = filter(self.shares_machine, self.graph.nodes)
        return [name for name in others if choice(name) == choice(node)]

    def describe(self, node: str | None) -> str:
        return f"the node {node}" if node else "this machine"

    def environment(self, node: str | None) -> Environment:
        planes = {"DYN_EVENT_PLANE": "nats"} if self.graph.discovery.nats else {}
        shared = Environment(planes, {}).overridden_by(self.graph.env, self.graph.secrets)
        if node is None:
            return shared
        return shared.overridden_by(self.graph.nodes[node].env, self.graph.nodes[node].secrets)

    def environ_with(self, environment: Environment) -> dict[str, str]:
        """All the variables that a process will have."""
        return {**self.environ, **environment.values}

    def gpus(self, node: str | None) -> tuple[str, ...] | None:
        """The GPUs that the graph may use on a node. None if this machine cannot tell."""
        stated = self.graph.nodes[node].gpus if node else None
        visible = self.environment(node).values.get("CUDA_VISIBLE_DEVICES")
        if visible is not None:
            return listed_gpus(visible)[:stated]
        if self.hardware and self.is_here(node):
            return self.hardware.gpus[:stated]
        return None if stated is None else tuple(map(str, range(stated)))

    def check_gpus(self, problems: Problems) -> None:
        """Each node must have at least the GPUs that the graph gives it."""
        for node in self.graph.nodes.values():
            found = self.gpus(node.name) or ()
            if node.gpus and len(found) < node.gpus:
                problems.append(
                    f"{self.graph.place('nodes', node.name, 'gpus')}: gpus: {node.name} is to have "
                    f"{node.gpus}, but {len(found)} are visible; lower `gpus`, or check the "
                    "driver and CUDA_VISIBLE_DEVICES"
                )

    def model_argv(self, group: Group) -> tuple[str, ...]:
        graph = self.graph
        if self.model and not group.model:
            return (f"--model={self.model}",)
        if not (model := group.model or graph.model):
            if not any(other.model for other in graph.groups):
                raise BatonError(f"{graph.path} names no model; add `model: NAME`, or pass --model")
            raise BatonError(
                f"{group.place}: {group.name} names no model; add `model: NAME` to the group or "
                "to the graph, or pass --model"
            )
        beside = graph.path.parent / model
        is_folder = os.path.isdir(beside)  # noqa: PTH112 (Path's own raises on a long name)
        if self.hardware and is_folder and str(beside) != model:
            return f"--model={beside.absolute()}", f"--served-model-name={model}"
        return (f"--model={model}",)
