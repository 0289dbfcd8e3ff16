"""A worker's life: start the engine, join Dynamo, serve, drain."""

import asyncio
import contextlib
import logging
import time
from typing import Any
from urllib.parse import urlsplit

import psutil
from dynamo.runtime import DistributedRuntime, Endpoint

from baton.contract import ChildProcessClient, EngineClient, InProcessClient
from baton.errors import BatonError
from baton.runtime.addresses import http_url, reachable
from baton.runtime.connection import connect
from baton.runtime.control import control_token
from baton.runtime.lifecycle import first_of, stop_event
from baton.runtime.members import Membership
from baton.settings.resolve import ResolvedWorker
from baton.worker.control import ControlServer, Health
from baton.worker.handlers import HANDLERS
from baton.worker.health import HealthCheck, canary
from baton.worker.metrics import WorkerMetrics
from baton.worker.model_files import frontend_files, sampling_defaults
from baton.worker.origins import Origins
from baton.worker.peers import meet_peers, profile_of
from baton.worker.publishers import publish_kv_events, publish_load
from baton.worker.registration import check_parsers, deregister, register
from baton.worker.watchdog import Watchdog, watch_engine

logger = logging.getLogger(__name__)

_CLIENTS: dict[str, type[EngineClient]] = {
    "child-process": ChildProcessClient,
    "in-process": InProcessClient,
}
_LEAVING_SECONDS = 2
_SPREAD_SECONDS = 0.3  # for routers to hear that this worker has left
_CLOSING_SECONDS = 1.5  # the end of the drain time, kept for cutting off what is still open
_EXIT_SECONDS = 0.5  # the end of that, kept for the interpreter


class Worker:
    _runtime: DistributedRuntime
    _endpoint: Endpoint
    _client: EngineClient | None = None
    _serving: asyncio.Future[None] | None = None
    _watching: asyncio.Task[None] | None = None
    _health_check: HealthCheck | None = None
    _has_failed = False

    def __init__(self, resolved: ResolvedWorker, membership: Membership) -> None:
        self._resolved = resolved
        self._settings = resolved.settings
        self._membership = membership
        # These can fail in a moment, so they come before an engine that may load for minutes.
        check_parsers(self._settings)
        self._model_files = frontend_files(self._settings)
        self._defaults = sampling_defaults(self._model_files)
        calls = {"clear-cache": self._clear_cache}
        self._control = ControlServer(control_token(membership.state_dir), self._health, calls)

    async def run(self) -> None:
        """Return after a signal and a drain. Raise `BatonError` when the engine fails."""
        control_url = await self._control.start(
            self._settings.control_host, self._settings.control_port
        )
        self._runtime = connect(self._settings)
        self._endpoint = self._runtime.endpoint(self._resolved.endpoint)
        self._membership.update(
            worker_id=self._endpoint.connection_id(),
            metrics_url=_metrics_url(self._runtime),
            control_url=control_url,
        )
        stop = stop_event()
        deadline = 0.0
        try:
            await first_of(stop.wait(), self._serve())
            deadline = time.monotonic() + self._settings.drain_seconds - _EXIT_SECONDS
            await self._drain()
        except BatonError:
            self._has_failed = True
            await self._leave_router()
            raise
        finally:
            await self._close(max(deadline - time.monotonic(), _CLOSING_SECONDS - _EXIT_SECONDS))
            await self._control.close()

    async def _serve(self) -> None:
        client = await _CLIENTS[self._settings.engine_client].start(self._resolved.spec)
        self._client = client
        watchdog = Watchdog(
            self._settings.engine_freeze_seconds, self._settings.engine_step_seconds
        )
        self._watching = asyncio.create_task(watch_engine(client, watchdog))
        serving, health_check = await self._join(client)
        self._runtime.set_health_status(True)
        self._membership.update(state="ready")
        self._membership.beat()
        logger.info(
            "Serving %s as %s on %s, with a context of %d tokens",
            self._resolved.served_model_name,
            self._resolved.role,
            client.info.device,
            client.info.max_seq_len,
        )
        interval = self._settings.health_check_seconds
        checks = [health_check.repeat(interval)] if interval else []
        await first_of(_fail_with(client), asyncio.shield(serving), *checks)
        raise BatonError("Dynamo's runtime stopped by itself; the lines above say why")

    async def _join(self, client: EngineClient) -> tuple[asyncio.Future[None], HealthCheck]:
        """The model is registered last, since requests follow it at once."""
        endpoint, settings = self._endpoint, self._settings
        metrics = WorkerMetrics(client, self._resolved.served_model_name, settings.log_requests)
        endpoint.metrics.register_prometheus_expfmt_callback(metrics.render)
        if settings.publish_kv_events:
            publish_kv_events(endpoint, client)
        if settings.publish_metrics:
            await publish_load(endpoint, client)
        origins = Origins(self._membership.state_dir.path / "origins")
        handler = HANDLERS[self._resolved.role](
            client, self._defaults, metrics, origins, settings.max_queued_requests
        )
        body = canary(settings.health_check_payload, client.info)
        self._health_check = HealthCheck(
            client, handler.generate, body, settings.engine_step_seconds
        )
        await self._health_check.run()
        serves_files = _metrics_url(self._runtime) is not None
        profile = profile_of(self._resolved, client.info, self._model_files, serves_files)
        await meet_peers(self._runtime, profile, self._membership)
        self._serving = asyncio.ensure_future(endpoint.serve_endpoint(handler.generate))
        await register(endpoint, self._resolved, client.info, self._model_files)
        return self._serving, self._health_check

    def _health(self) -> Health:
        state = "failed" if self._has_failed else self._membership.state
        return Health(state, self._health_check.passed if self._health_check else 0)

    async def _clear_cache(self, _: dict[str, Any]) -> dict[str, int]:
        assert self._client is not None
        cleared = await self._client.clear_cache()
        if cleared.refusal is not None:
            raise BatonError(cleared.refusal)
        return {"evicted_blocks": cleared.evicted_blocks, "held_blocks": cleared.held_blocks}

    async def _leave_router(self) -> None:
        """Dynamo goes on routing to a worker that only says that it is not healthy."""
        self._runtime.set_health_status(False)
        if self._serving is not None:
            # Dynamo raises no narrower type. If discovery is what failed, the exit must go on.
            with contextlib.suppress(Exception):
                async with asyncio.timeout(_LEAVING_SECONDS):
                    await deregister(self._endpoint, self._resolved.role)

    async def _drain(self) -> None:
        if self._client is None or self._serving is None:
            return
        self._membership.update(state="draining")
        seconds = self._settings.drain_seconds
        logger.info("Draining for up to %g s", seconds)
        try:
            async with asyncio.timeout(max(seconds - _CLOSING_SECONDS, seconds / 2)):
                await first_of(self._finish(self._client, self._serving), _fail_with(self._client))
        except TimeoutError:
            logger.warning("Out of time to drain; open requests move to another worker or fail")

    async def _finish(self, client: EngineClient, serving: asyncio.Future[None]) -> None:
        await self._leave_router()
        await asyncio.sleep(_SPREAD_SECONDS)
        self._runtime.shutdown()
        await asyncio.shield(serving)  # ends with the last open stream
        while client.load.blocks.get("leased"):  # decode workers have yet to pull these
            await asyncio.sleep(0.02)

    async def _close(self, seconds: float) -> None:
        """Open streams end in an error that the frontend migrates, once the engine is closed."""
        if self._watching is not None:
            self._watching.cancel()
        self._runtime.shutdown()
        try:
            async with asyncio.timeout(seconds):
                if self._client is not None:
                    await self._client.close()
                if self._serving is not None:
                    await asyncio.wait([self._serving])
        except TimeoutError:
            for child in psutil.Process().children(recursive=True):  # a hung engine
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()


async def _fail_with(client: EngineClient) -> None:
    raise BatonError(f"the engine died: {await client.wait_ended()}")


def _metrics_url(runtime: DistributedRuntime) -> str | None:
    # Dynamo's type stubs lack this method.
    address = urlsplit(runtime.system_status_server_url() or "")  # type: ignore[attr-defined]
    if address.hostname is None or address.port is None:
        return None
    return f"{http_url(reachable(address.hostname), address.port)}/metrics"
