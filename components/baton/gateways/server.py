"""Listens until a signal comes, and then lets open requests finish."""

import asyncio
import contextlib
import logging
import ssl
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from baton.errors import BatonError
from baton.gateways.app import make_app
from baton.gateways.frontend_client import FrontendClient
from baton.gateways.http2 import Http2Tunnels
from baton.gateways.listener import listen
from baton.gateways.refusal import RefusalError
from baton.gateways.settings import GatewaySettings
from baton.graph.control.process_table import processes
from baton.runtime.descriptors import FEW_FILES
from baton.runtime.lifecycle import stop_event
from baton.runtime.members import Membership, models_of

logger = logging.getLogger(__name__)

_LONGEST_HEADER = 2**16  # aiohttp's own 8 KiB is less than a frontend takes
_IDLE_SECONDS = 7  # longer than the 5 s for which OpenAI's client keeps a connection


class _Drain:
    """aiohttp's own drain stops reading uploads, and may take twice its time."""

    def __init__(self) -> None:
        self._open: set[asyncio.Task[Any]] = set()
        self._has_begun = False

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._has_begun:
            raise RefusalError(503, "the gateway is stopping")
        self.wait_for_this_task()
        return await handler(request)

    def wait_for_this_task(self) -> None:
        if task := asyncio.current_task():
            self._open.add(task)
            task.add_done_callback(self._open.discard)

    async def run(self, seconds: float) -> None:
        self._has_begun = True
        if self._open:
            await asyncio.wait(self._open, timeout=seconds)
        if unfinished := [task for task in self._open if task.cancel()]:
            logger.warning("Ended %d open requests after %s s", len(unfinished), seconds)


async def serve(
    settings: GatewaySettings, tls: ssl.SSLContext | None, membership: Membership, file_limit: int
) -> None:
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    stop, drain = stop_event(), _Drain()
    async with FrontendClient(settings.frontend_url, file_limit) as frontends:
        app = make_app(settings, frontends, stop, lambda: _graph_models(membership))
        app.middlewares.append(drain.track)
        runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,  # which closes the connection to the frontend in turn
            auto_decompress=False,  # `read_body` does it, after the key and within the limit
            shutdown_timeout=1,
            **_connection_limits(settings, file_limit),
        )
        await runner.setup()
        try:
            assert runner.server is not None
            tunnels = None
            if settings.open:  # a tunnel would go round the guards
                tunnels = Http2Tunnels(settings.frontend_url[0], drain.wait_for_this_task)
            listener = await listen(runner.server, settings, tls, file_limit, tunnels)
            membership.update(state="ready")
            membership.beat()
            logger.info("Listening at %s", settings.url())
            await stop.wait()
            membership.update(state="draining")
            listener.close()
            await drain.run(settings.drain_seconds)
        finally:
            await runner.cleanup()


def _graph_models(membership: Membership) -> list[str]:
    """Those with a worker in the gateway's graph, even one that is restarting."""
    with contextlib.suppress(OSError, BatonError):
        return models_of(processes(membership.state_dir, refresh=False))
    return []


def _connection_limits(settings: GatewaySettings, file_limit: int) -> dict[str, Any]:
    """An open gateway treats connections as the frontend whose port it has taken."""
    if not settings.open:
        return {}
    limits = {"max_line_size": _LONGEST_HEADER, "max_field_size": _LONGEST_HEADER}
    return limits | ({"keepalive_timeout": _IDLE_SECONDS} if file_limit < FEW_FILES else {})


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Malformed HTTP would log a traceback, with the offending line, which may hold the key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
