"""This machine's part of a graph."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from baton.errors import BatonError
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.spec.graph import Graph, Node
from baton.runtime.binding import interface_of, ip_of, node_variables
from baton.settings.schema.suggestions import suggestion


@dataclass(frozen=True)
class LocalPart:
    plan: LaunchPlan  # made without a look at any machine
    nodes: tuple[str | None, ...]  # those that this machine is. None, in a graph without nodes

    @classmethod
    def of(cls, plan: LaunchPlan, node: str | None) -> "LocalPart":
        """Without `node`, every node whose address this machine has."""
        nodes = plan.graph.nodes
        if node is not None and node not in nodes:
            hint = suggestion(node, nodes) or "; it names none"
            raise BatonError(f"{plan.graph.place('nodes')}: the graph has no node {node!r}{hint}")
        if node is not None or not nodes:
            return cls(plan, (node,))
        return cls(plan, tuple(name for name in nodes if _is_here(nodes[name])))

    @property
    def graph(self) -> Graph:
        return self.plan.graph

    @property
    def launches(self) -> list[Launch]:
        return [
            launch for launch in self.plan.launches if set(launch.nodes or [None]) & {*self.nodes}
        ]

    def address(self, node: str | None) -> str:
        return self.graph.nodes[node].address if node else "127.0.0.1"

    def gpu_user(self) -> str | None:
        """What cannot run here without a GPU."""
        for launch in self.launches:
            settings = launch.worker and launch.worker.settings
            if settings and (
                launch.gpus or "cuda" in settings.device or settings.engine == "trtllm"
            ):
                return launch.name
        return next((f"the node {n}" for n in self.nodes if n and self.graph.nodes[n].gpus), None)

    def worker_environ(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The variables of the first worker here, which decide how NIXL goes."""
        worker = next((launch for launch in self.launches if launch.worker), None)
        defaults = {}
        if worker and worker.node:
            with contextlib.suppress(BatonError):  # the check of the ports tells
                defaults = node_variables(self.address(worker.node))
        return {**defaults, **environ, **(worker.env if worker else {})}


def _is_here(node: Node) -> bool:
    with contextlib.suppress(BatonError):
        return interface_of(ip_of(node.address)) is not None
    return False
