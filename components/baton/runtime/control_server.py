"""A worker's or supervisor's control port: open probes, and calls that need the graph's token."""

import hmac
import json
import logging
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from aiohttp import web

from baton.errors import BatonError
from baton.runtime.addresses import http_url, reachable

logger = logging.getLogger(__name__)

# From a JSON object to another. It refuses by raising `BatonError`.
Call = Callable[[dict[str, Any]], Awaitable[Mapping[str, Any]]]

_MAX_BODY_BYTES = 2**16


class Health(NamedTuple):
    state: str  # as in `baton ps`
    health_checks: int  # passed so far


class ControlServer:
    def __init__(
        self,
        token: str,
        health: Callable[[], Health],
        calls: Mapping[str, Call],
        max_body_bytes: int = _MAX_BODY_BYTES,
    ) -> None:
        self._authorization = f"Bearer {token}".encode()
        self._health = health
        self._calls = calls
        app = web.Application(client_max_size=max_body_bytes)
        app.router.add_get("/live", self._live)
        app.router.add_get("/ready", self._ready)
        app.router.add_post("/control/{name}", self._call)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)

    async def start(self, host: str, port: int) -> str:
        """Return its URL."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            raise BatonError(
                f"cannot listen on {host}, port {port} ({error.strerror}); "
                "see --control-host and --control-port"
            ) from None
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()
        return http_url(reachable(host), listener.getsockname()[1])

    async def close(self) -> None:
        await self._runner.cleanup()

    async def _live(self, _: web.Request) -> web.Response:
        health = self._health()
        return web.json_response(health._asdict(), status=503 if health.state == "failed" else 200)

    async def _ready(self, _: web.Request) -> web.Response:
        health = self._health()
        return web.json_response(health._asdict(), status=200 if health.state == "ready" else 503)

    async def _call(self, request: web.Request) -> web.Response:
        given = request.headers.get("Authorization", "").encode(errors="surrogateescape")
        if not hmac.compare_digest(given, self._authorization):
            return _refusal(401, "the call lacks this graph's control token")
        name = request.match_info["name"]
        if name not in self._calls:
            return _refusal(404, f"there is no such call; there are: {', '.join(self._calls)}")
        try:
            arguments = json.loads(await request.read() or b"{}")
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            return _refusal(400, "the body must be a JSON object, or empty")
        if (state := self._health().state) != "ready":
            return _refusal(409, f"the worker is {state}")
        try:
            answer = await self._calls[name](arguments)
        except BatonError as error:
            return _refusal(409, str(error))
        except OSError as error:  # such as a lack of descriptors
            return _refusal(503, str(error))
        logger.info("Control call %s: %s", name, json.dumps(answer))
        return web.json_response(answer)


def _refusal(status: int, message: str) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return web.json_response({"error": message}, status=status, headers=headers)
