"""A supervisor's control port: a worker's kind, which also relays metrics from loopback."""

import http.client
from collections.abc import Mapping
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from baton.graph.control.nodes import ANSWER_SECONDS
from baton.graph.control.process_table import local_processes
from baton.runtime.control import control_token
from baton.runtime.fetch import fetch
from baton.runtime.lifecycle import in_thread
from baton.runtime.members import Member
from baton.runtime.state import StateDir
from baton.worker.control import Call, ControlServer, Health

_LOOPBACK = ("127.0.0.1", "::1")


class ControlPort(ControlServer):
    def __init__(self, state_dir: StateDir, calls: Mapping[str, Call]) -> None:
        super().__init__(control_token(state_dir), lambda: Health("ready", 0), calls)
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
