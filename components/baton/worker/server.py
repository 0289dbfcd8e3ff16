"""A worker's lifecycle: start the engine, join Dynamo, serve, drain."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import math
import os
import time
from typing import Any
from urllib.parse import urlsplit

import psutil
from dynamo.runtime import DistributedRuntime

from baton.contract import ChildProcessClient, EngineClient, InProcessClient, LoadSnapshot
from baton.contract.background import Tasks
from baton.errors import BatonError
from baton.runtime.addresses import http_url, reachable
from baton.runtime.connection import connect
from baton.runtime.control import control_token
from baton.runtime.control_server import Call, ControlServer, Health
from baton.runtime.lifecycle import first_of, stop_event
from baton.runtime.listing import DiscoveryLostError, Listing, store_of
from baton.runtime.members import Membership
from baton.settings.resolve import ResolvedWorker
from baton.settings.worker import Role
from baton.worker.frontend_files import frontend_folder, stand_by_prompt
from baton.worker.health_check import HealthCheck
from baton.worker.health_payload import health_check_request
from baton.worker.metrics.prometheus import WorkerMetrics
from baton.worker.model_files import model_and_tokenizer, read_model_files
from baton.worker.roles.coordinator import RoleCoordinator
from baton.worker.roles.endpoints import RoleEndpoints
from baton.worker.roles.manager import RoleManager
from baton.worker.roles.profile import profile_of
from baton.worker.serving.encoder_client import EncoderClient
from baton.worker.serving.handlers import HANDLERS
from baton.worker.serving.images import media_rules
from baton.worker.serving.migration_table import MigrationTable
from baton.worker.serving.model_describer import ModelDescriber, model_info
from baton.worker.serving.parsing.aids import ParserAids
from baton.worker.serving.prompt_describer import PromptDescriber
from baton.worker.serving.request_manager import RequestManager
from baton.worker.watchdog import Watchdog, watch_engine

logger = logging.getLogger(__name__)

_CLIENTS: dict[str, type[EngineClient]] = {
    "child-process": ChildProcessClient,
    "in-process": InProcessClient,
}
_LEAVING_SECONDS = 2
_DEREGISTERED_SECONDS = 0.3  # for routers to hear that this worker has left
_CLOSING_SECONDS = 1.5  # the end of the drain time, kept for cutting off what is still open
_EXIT_SECONDS = 0.5  # the end of that, kept for the interpreter


class Worker:
    _runtime: DistributedRuntime
    _metrics: WorkerMetrics
    _listing: Listing
    _endpoints: RoleEndpoints
    _client: EngineClient | None = None
    _roles: RoleManager | None = None  # set once the worker may be listed
    _watching: asyncio.Future[None] | None = None
    _health_check: HealthCheck | None = None
    _has_failed = False

    def __init__(self, resolved: ResolvedWorker, membership: Membership) -> None:
        self._resolved = resolved
        self._settings = resolved.settings
        self._membership = membership
        membership.update(model=resolved.served_model_name)
        # These can fail in a moment, so they come before an engine that may load for minutes.
        files = read_model_files(*model_and_tokenizer(self._settings), self._settings)
        for notice in files.notices:
            logger.warning("%s", notice)
        self._parsers = files.parsers
        self._parser_aids = ParserAids(files.parsers, files.tokenizer)
        if resolved.role != "encode":
            logger.info("Parsers: %s", files.parsers)
        self._model_files = frontend_folder(files)
        self._tokenizer_folder = files.tokenizer_folder
        self._model_info = model_info(files, self._settings)
        self._defaults = files.sampling_defaults
        self._stand_by_prompt = stand_by_prompt(files)
        self._tasks = Tasks()
        self._drain_seconds = self._settings.drain_seconds
        calls: dict[str, Call] = {
            "clear-cache": self._clear_cache,
            "role": self._change_role,
            "prepare-stop": self._prepare_stop,
            "drain-time": self._set_drain_time,
        }
        self._control = ControlServer(control_token(membership.state_dir), self._health, calls)

    async def run(self) -> None:
        """Return after a signal and a drain. Raise `BatonError` when it cannot serve."""
        control_url = await self._control.start(
            self._settings.control_host, self._settings.control_port
        )
        self._runtime = connect(self._settings)
        worker_id = self._runtime.endpoint(self._resolved.endpoint).connection_id()
        self._membership.update(
            worker_id=worker_id, metrics_url=_metrics_url(self._runtime), control_url=control_url
        )
        store = store_of(self._settings.discovery_backend, worker_id, os.environ)
        self._listing = Listing(store, self._on_listing_change)
        stop = stop_event()
        deadline, lost = 0.0, None
        try:
            try:
                await first_of(
                    stop.wait(), self._serve(), self._listing.keep(), self._raise_task_failure()
                )
            except DiscoveryLostError as error:  # its open requests can still finish
                lost = BatonError(f"no request can reach this worker any longer: {error}")
                logger.error("No request can reach this worker any longer: %s", error)
            deadline = time.monotonic() + self._drain_seconds - _EXIT_SECONDS
            await self._drain()
            if lost is not None:
                raise lost
        except Exception:
            self._has_failed = True
            self._membership.update(state="draining")
            await self._leave_router()
            raise
        finally:
            await self._close(max(deadline - time.monotonic(), _CLOSING_SECONDS - _EXIT_SECONDS))
            await self._control.close()

    async def _serve(self) -> None:
        client = await _CLIENTS[self._settings.engine_client].start(self._resolved.spec)
        self._client = client
        self._membership.update(numerics=client.info.numerics_mode)
        watchdog = Watchdog(
            self._settings.engine_freeze_seconds, self._settings.engine_step_seconds
        )
        self._watching = self._tasks.spawn(watch_engine(client, watchdog))
        health_check = await self._join(client)
        self._set_ready(self._listing.is_complete)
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
        await first_of(
            _raise_engine_death(client), asyncio.wait(self._endpoints.serving[:1]), *checks
        )
        raise BatonError("Dynamo's runtime stopped by itself; the lines above say why")

    async def _raise_task_failure(self) -> None:
        try:
            await self._tasks.failed()
        except Exception as error:  # Dynamo raises no narrower type
            raise BatonError(f"a task of the worker failed: {error!r}") from error

    def _on_listing_change(self, is_listed: bool) -> None:
        if self._membership.state in ("ready", "unlisted"):
            self._set_ready(is_listed)

    def _set_ready(self, is_listed: bool) -> None:
        self._runtime.set_health_status(is_listed)
        self._membership.update(state="ready" if is_listed else "unlisted")

    async def _join(self, client: EngineClient) -> HealthCheck:
        runtime, worker, settings = self._runtime, self._resolved, self._settings
        metrics = WorkerMetrics(client, worker.served_model_name, settings.log_requests)
        runtime.endpoint(worker.endpoint).metrics.register_prometheus_expfmt_callback(
            metrics.render
        )
        self._metrics = metrics
        self._publish_role(worker.role)
        requests = await self._request_manager(client)
        prompts = PromptDescriber(self._model_files)
        model = ModelDescriber(self._model_info, client.info, self._tokenizer_folder)
        handlers = {
            role: kind(requests, metrics, prompts, model) for role, kind in HANDLERS.items()
        }
        self._endpoints = RoleEndpoints(
            runtime,
            client,
            settings,
            self._model_files,
            handlers,
            self._listing,
            self._tasks,
            self._parsers,
        )
        body = health_check_request(settings.health_check_payload, client.info)
        self._health_check = HealthCheck(
            client, handlers[worker.role].generate, body, settings.engine_step_seconds
        )
        await self._health_check.run()
        describe = functools.partial(
            profile_of,
            info=client.info,
            model_files=self._model_files,
            serves_files=_metrics_url(runtime) is not None,
        )
        coordinator = RoleCoordinator(runtime, describe(worker), self._membership, self._tasks)
        await coordinator.join(may_move=settings.endpoint is None)
        worker = dataclasses.replace(worker, endpoint=coordinator.own.endpoint)
        self._roles = RoleManager(
            worker,
            client.info,
            self._endpoints,
            coordinator,
            describe,
            self._publish_role,
            self._listing,
            self._tasks,
        )
        await self._endpoints.register(worker)
        return self._health_check

    async def _request_manager(self, client: EngineClient) -> RequestManager:
        settings, encoder_client = self._settings, None
        if settings.encode_endpoint:
            encode_workers = await self._runtime.endpoint(settings.encode_endpoint).client()
            encoder_client = EncoderClient(encode_workers, self._metrics.count_image_fallbacks)
        migrations = MigrationTable(self._membership.state_dir.path / "origins")
        return RequestManager(
            client,
            self._defaults,
            migrations,
            settings.max_queued_requests,
            media_rules(settings),
            encoder_client,
            self._stand_by_prompt,
            parser_aids=self._parser_aids,
        )

    def _publish_role(self, role: Role) -> None:
        self._membership.update(role=role)
        self._metrics.show_role(role)

    async def _change_role(self, arguments: dict[str, Any]) -> dict[str, str]:
        assert self._roles is not None
        return await self._roles.change(arguments)

    async def _prepare_stop(self, arguments: dict[str, Any]) -> dict[str, str | None]:
        assert self._roles is not None
        return await self._roles.prepare_stop(arguments)

    async def _set_drain_time(self, arguments: dict[str, Any]) -> dict[str, float]:
        seconds = arguments.get("seconds")
        if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
            raise BatonError("`seconds` must be a number, at least 0")
        self._drain_seconds = seconds
        return {"seconds": seconds}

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
        if self._roles is not None:
            # Dynamo raises no narrower type. If discovery is what failed, the exit must go on.
            with contextlib.suppress(Exception):
                async with asyncio.timeout(_LEAVING_SECONDS):
                    await self._roles.deregister_all()

    async def _drain(self) -> None:
        if self._client is None or self._roles is None:
            return
        self._membership.update(state="draining")
        seconds = self._drain_seconds
        logger.info("Draining for up to %g s", seconds)
        try:
            async with asyncio.timeout(max(seconds - _CLOSING_SECONDS, seconds / 2)):
                await first_of(
                    self._finish_requests(self._client), _raise_engine_death(self._client)
                )
        except TimeoutError:
            logger.warning("Out of time to drain; open requests move to another worker or fail")

    async def _finish_requests(self, client: EngineClient) -> None:
        await self._leave_router()
        await asyncio.sleep(_DEREGISTERED_SECONDS)
        self._runtime.shutdown()
        await self._endpoints.wait_closed()
        while _awaits_pulls(client.load):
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
                if self._roles is not None:
                    await self._endpoints.wait_closed()
        except TimeoutError:
            for child in psutil.Process().children(recursive=True):  # the engine hangs
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()


def _awaits_pulls(load: LoadSnapshot) -> bool:
    return bool(load.blocks.get("leased") or load.pending_handoffs or load.image_leases)


async def _raise_engine_death(client: EngineClient) -> None:
    raise BatonError(f"the engine died: {await client.wait_ended()}")


def _metrics_url(runtime: DistributedRuntime) -> str | None:
    # Dynamo's type stubs lack this method.
    address = urlsplit(runtime.system_status_server_url() or "")  # type: ignore[attr-defined]
    if address.hostname is None or address.port is None:
        return None
    return f"{http_url(reachable(address.hostname), address.port)}/metrics"
