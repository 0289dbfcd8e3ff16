"""A supervisor as the graph's other nodes and the `baton` command see it."""

import asyncio
import os
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar

import msgspec

from baton.errors import BatonError
from baton.graph.control.control_port import ControlPort, _as_seen_remotely
from baton.graph.control.nodes import KnownNodes, NodeStatus, write_known_nodes
from baton.graph.control.operations import Operations
from baton.graph.control.process_table import local_processes
from baton.graph.supervisor.discovery_servers import own_address
from baton.graph.supervisor.readiness import routing_problem
from baton.graph.supervisor.service_manager import ServiceManager
from baton.runtime.lifecycle import in_thread
from baton.runtime.state import StateDir

_Arguments = dict[str, Any]
_T = TypeVar("_T")


class NodeControlServer:
    def __init__(self, manager: ServiceManager, state_dir: StateDir) -> None:
        self.has_started = False
        self.stop_requested = asyncio.Event()
        self._manager = manager
        self._state_dir = state_dir
        self._node = manager.plan.node.name if manager.plan.node else ""
        self._operations = Operations(manager, state_dir)
        self._port: ControlPort | None = None
        self._url = ""

    async def open(self) -> None:
        calls = {
            "status": self._status,
            "routing": self._routing,
            "resize": self._resize,
            "replace": self._replace,
            "stop": self._stop,
            "scale": self._scale,
            "restart": self._restart,
        }
        self._port = ControlPort(self._state_dir, calls)
        self._url = await self._port.start(own_address(self._manager.plan), 0)
        self.publish()

    def publish(self) -> None:
        write_known_nodes(
            self._state_dir, KnownNodes(os.getpid(), self._node, nodes=[self.status()])
        )

    async def close(self) -> None:
        if self._port is not None:
            await self._port.close()

    def status(self) -> NodeStatus:
        members = local_processes(self._state_dir)
        return NodeStatus(
            self._node,
            self._url,
            [_as_seen_remotely(member, self._node or None, self._url) for member in members],
            has_started=self.has_started,
            is_stopping=self._manager.is_stopping or self.stop_requested.is_set(),
            sizes=self._manager.sizes,
            scale_version=self._manager.scale_version,
            stand_in=self._operations.stand_in,
        )

    async def _status(self, _: _Arguments) -> Mapping[str, Any]:
        return dict(msgspec.to_builtins(self.status()))

    async def _routing(self, arguments: _Arguments) -> Mapping[str, Any]:
        """Asked of a frontend's own node, since its port may be open to no other."""
        plan, roles = self._manager.plan, _field(arguments, "roles", dict[str, str])
        for name, service in list(self._manager.services.items()):
            if name in plan.frontends and service.state == "ready":
                frontend = plan.frontends[name]
                if problem := await in_thread(routing_problem, plan, os.environ, roles, frontend):
                    return {"problem": problem}
        return {"problem": None}

    async def _resize(self, arguments: _Arguments) -> Mapping[str, Any]:
        sizes = _field(arguments, "sizes", dict[str, int])
        role = _field(arguments, "role", str) if arguments.get("role") else None
        return await _outcome(self._manager.resize(sizes, _field(arguments, "resizes", int), role))

    async def _replace(self, arguments: _Arguments) -> Mapping[str, Any]:
        return await _outcome(self._manager.restart(_field(arguments, "name", str)))

    async def _stop(self, _: _Arguments) -> Mapping[str, Any]:
        self.stop_requested.set()
        return {}

    async def _scale(self, arguments: _Arguments) -> Mapping[str, Any]:
        group, replicas = _field(arguments, "group", str), _field(arguments, "replicas", int)
        return await self._operations.scale(group, replicas)

    async def _restart(self, arguments: _Arguments) -> Mapping[str, Any]:
        return await self._operations.restart(_field(arguments, "group", str))


def _field(arguments: _Arguments, name: str, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(arguments.get(name), kind)
    except msgspec.ValidationError as error:
        raise BatonError(f"{name}: {error}") from None


async def _outcome(step: Awaitable[None]) -> Mapping[str, Any]:
    """A step that fails is no refusal of the call, and the leader words it for the user."""
    try:
        await step
    except BatonError as error:
        return {"failure": str(error)}
    return {}
