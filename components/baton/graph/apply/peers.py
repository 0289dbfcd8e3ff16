"""The nodes that an apply involves, as its leader calls them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from baton.errors import BatonError
from baton.graph.control.nodes import NodeStatus, call_node_while_alive
from baton.runtime.state import StateDir


@dataclass(frozen=True)
class Peers:
    state_dir: StateDir
    nodes: Sequence[NodeStatus]  # as they were before the apply, the leader among them

    def check_answering(self) -> None:
        for node in self.nodes:
            if not node.is_reachable:
                raise BatonError(f"{node.title} does not answer, and may still run the old workers")
            if node.applied is None:
                raise BatonError(f"{node.title} runs a release of Baton that has no `baton apply`")

    async def call(self, name: str, /, **arguments: object) -> list[dict[str, Any]]:
        """It raises at the first failure, so that no worker loads for minutes in vain."""
        body = msgspec.to_builtins(arguments)

        async def call_one(node: NodeStatus) -> dict[str, Any]:
            answer = await call_node_while_alive(self.state_dir, node, f"apply-{name}", body)
            if failure := answer.get("failure"):
                raise BatonError(failure)
            return answer

        calls = [asyncio.ensure_future(call_one(node)) for node in self.nodes]
        try:
            return await asyncio.gather(*calls)
        finally:
            for each in calls:
                each.cancel()
