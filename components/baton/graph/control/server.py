"""A supervisor's control server, which the graph's other nodes and the `baton` command call."""

import asyncio
import http.client
import os
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from baton.errors import BatonError
from baton.graph.apply.node import NodeApply
from baton.graph.control.apply_calls import apply_calls
from baton.graph.control.nodes import ANSWER_SECONDS, NodeStatus, write_known_nodes
from baton.graph.control.operations import Operations
from baton.graph.control.process_table import local_processes
from baton.graph.logs.reader import Cursor, read_page
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.discovery_servers import own_address
from baton.graph.supervisor.readiness import routing_problem
from baton.graph.supervisor.service_manager import ServiceManager
from baton.runtime.control import control_token
from baton.runtime.control_server import Call, ControlServer, Health
from baton.runtime.fetch import fetch
from baton.runtime.lifecycle import in_thread
from baton.runtime.members import Member
from baton.runtime.state import StateDir
from baton.settings.schema.yaml_file import MAX_CHARACTERS

_Arguments = dict[str, Any]
_T = TypeVar("_T")
_LOOPBACK = ("127.0.0.1", "::1")
_MAX_BODY_BYTES = 8 * MAX_CHARACTERS  # an apply brings a graph, whose characters JSON escapes


class NodeControlServer:
    def __init__(self, manager: ServiceManager, state_dir: StateDir, console: Console) -> None:
        self.has_started = False
        self.node_apply = NodeApply(manager, state_dir, console)
        self.stop_requested = asyncio.Event()
        self._manager = manager
        self._state_dir = state_dir
        self._node = manager.plan.node_name or ""
        self._operations = Operations(manager, state_dir, console)
        self._server: _MetricsRelayServer | None = None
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
            **apply_calls(self._operations, self.node_apply),
            "logs": self._logs,
        }
        self._server = _MetricsRelayServer(self._state_dir, calls)
        self._url = await self._server.start(own_address(self._manager.plan), 0)
        self.publish()

    def publish(self) -> None:
        write_known_nodes(self._state_dir, self._node, None, [self.status()])

    async def close(self) -> None:
        if self._server is not None:
            await self._server.close()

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
            applied=self.node_apply.applied,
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

    async def _logs(self, arguments: _Arguments) -> Mapping[str, Any]:
        page = await in_thread(read_page, self._state_dir, _field(arguments, "cursor", Cursor))
        return dict(msgspec.to_builtins(page))


def _field(arguments: _Arguments, name: str, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(arguments.get(name), kind)
    except msgspec.ValidationError as error:
        raise BatonError(f"{name}: {error}") from None


async def _outcome(step: Awaitable[str | None]) -> Mapping[str, Any]:
    """A failed step is returned and not raised, so that the leader can word the error."""
    try:
        return {"warning": await step}
    except BatonError as error:
        return {"failure": str(error)}


class _MetricsRelayServer(ControlServer):
    """A control server that also relays the metrics of processes that listen on loopback."""

    def __init__(self, state_dir: StateDir, calls: Mapping[str, Call]) -> None:
        token = control_token(state_dir)
        super().__init__(token, lambda: Health("ready", 0), calls, _MAX_BODY_BYTES)
        self._state_dir = state_dir
        self._runner.app.router.add_get("/metrics/{name}", self._relay)

    async def _relay(self, request: web.Request) -> web.Response:
        urls = {member.name: member.metrics_url for member in local_processes(self._state_dir)}
        if not (url := urls.get(request.match_info["name"])):
            raise web.HTTPNotFound
        try:
            status, text = await in_thread(fetch, url, ANSWER_SECONDS)
        except (OSError, http.client.HTTPException):
            raise web.HTTPBadGateway from None
        return web.Response(status=status, text=text)


def _as_seen_remotely(member: Member, node: str | None, control_url: str) -> Member:
    """A frontend's metrics share the public port, which other nodes may be unable to reach."""
    url = member.metrics_url
    if url and _is_private(url) and not _is_private(control_url):
        url = f"{control_url}/metrics/{member.name}"
    return msgspec.structs.replace(member, node=node, metrics_url=url)


def _is_private(url: str) -> bool:
    return urlsplit(url).hostname in _LOOPBACK
