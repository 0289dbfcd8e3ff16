"""This machine's part of a graph."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from baton.errors import BatonError
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan, find_node
from baton.graph.spec.graph import Graph
from baton.runtime.binding import is_this_machine, node_variables


@dataclass(frozen=True)
class LocalPart:
    plan: LaunchPlan  # made without a look at any machine
    nodes: tuple[str | None, ...]  # those that this machine is. None, in a graph without nodes

    @classmethod
    def of(cls, plan: LaunchPlan, node: str | None) -> "LocalPart":
        """Without `node`, every node whose address this machine has."""
        nodes = plan.graph.nodes
        if find_node(plan.graph, node) or not nodes:
            return cls(plan, (node,))
        return cls(plan, tuple(name for name in nodes if is_this_machine(nodes[name].address)))

    @property
    def graph(self) -> Graph:
        return self.plan.graph

    @property
    def launches(self) -> list[Launch]:
        here = set(self.nodes)
        return [launch for launch in self.plan.launches if here & set(launch.nodes or [None])]

    def address(self, node: str | None) -> str:
        return self.graph.nodes[node].address if node else "127.0.0.1"

    def gpu_user(self) -> str | None:
        """The name of something that cannot run here without a GPU."""
        for launch in self.launches:
            if launch.worker:
                settings = launch.worker.settings
                # Unless the graph gives them GPUs, the built-in engine's ranks can do without.
                insists = self.graph.group(launch.group).gpus or launch.worker.engine == "trtllm"
                if (
                    (launch.gpus and insists)
                    or "cuda" in settings.device
                    or settings.engine == "trtllm"
                ):
                    return launch.name
        with_gpus = [name for name in self.nodes if name and self.graph.nodes[name].gpus]
        return f"the node {with_gpus[0]}" if with_gpus else None

    def worker_environ(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The variables of the first worker here, which decide how NIXL goes."""
        worker = next((launch for launch in self.launches if launch.worker), None)
        defaults = {}
        if worker and worker.node:
            with contextlib.suppress(BatonError):  # the check of the ports reports it
                defaults = node_variables(self.address(worker.node))
        return {**defaults, **environ, **(worker.env if worker else {})}
