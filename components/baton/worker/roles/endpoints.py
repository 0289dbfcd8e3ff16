"""A worker's Dynamo endpoints: one for each role that it has had."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from dynamo.runtime import DistributedRuntime, Endpoint

from baton.contract import EngineClient
from baton.contract.background import Tasks
from baton.errors import BatonError
from baton.runtime.listing import Listing
from baton.settings.resolve import ResolvedWorker
from baton.settings.worker import Role, WorkerSettings
from baton.worker.metrics.publishers import CachePublisher, ForwardPassPublisher, LoadPublisher
from baton.worker.parsers import Parsers
from baton.worker.roles.registration import deregister_endpoint, register_model_card
from baton.worker.serving.handlers import Handler

logger = logging.getLogger(__name__)

_HANDOFF_SECONDS = 0.05  # for a frontend to take a prefill worker's answer to a decode worker
_QUIET_SECONDS = 0.4
_LOADING_SECONDS = 10
_DISCOVERY_SECONDS = 60


class RoleEndpoints:
    """A deregistered endpoint goes on answering, for the requests that were already sent to it."""

    def __init__(
        self,
        runtime: DistributedRuntime,
        client: EngineClient,
        settings: WorkerSettings,
        model_files: Path,
        handlers: Mapping[Role, Handler],
        listing: Listing,
        tasks: Tasks,
        parsers: Parsers,
    ) -> None:
        self.serving: list[asyncio.Future[Exception | None]] = []
        self.roles: dict[str, Role] = {}  # of every endpoint ever served
        self._runtime = runtime
        self._info = client.info
        self._model_files = model_files
        self._parsers = parsers
        self._handlers = handlers
        self._listing = listing
        self._tasks = tasks
        self._endpoints: dict[str, Endpoint] = {}
        self._registered: set[str] = set()
        self._active: set[str] = set()  # those for which `register` has succeeded
        self._servers: dict[str, asyncio.Future[Exception | None]] = {}
        has_cache = settings.disaggregation_mode != "encode"
        self._cache = CachePublisher(client) if has_cache and settings.publish_kv_events else None
        self._load = LoadPublisher(client) if has_cache and settings.publish_metrics else None
        # Without steps to publish, Dynamo would tell its planner that a busy worker is idle.
        has_steps = client.info.reports_step_load and settings.publishes_forward_passes
        self._steps = ForwardPassPublisher(client) if has_steps else None

    async def register(self, worker: ResolvedWorker) -> None:
        """Make the worker routable in its role. A failure undoes what was registered so far."""
        name = worker.endpoint
        if name in self._registered:
            return
        try:
            async with _discovery_timeout():
                await self._register(worker)
            await self._listing.repair()  # so that it watches the new entries too
            if self._servers[name].done() and (failure := self._servers[name].result()):
                raise failure
        except Exception as error:  # Dynamo raises no narrower type
            with contextlib.suppress(Exception):
                await self.deregister(name)
            raise BatonError(f"it cannot register as {worker.role}: {error}") from None
        self._active.add(name)

    async def _register(self, worker: ResolvedWorker) -> None:
        """The model is registered last, since requests follow it at once."""
        name = worker.endpoint
        is_served = name in self._servers and not self._servers[name].done()
        if not is_served:  # Dynamo cannot serve an `Endpoint` again that has failed
            self._endpoints[name] = self._runtime.endpoint(name)
        endpoint = self._endpoints[name]
        self._registered.add(name)
        if self._cache is not None:
            self._cache.start(endpoint)
        if self._load is not None:
            await self._load.start(endpoint)
        if self._steps is not None:
            self._steps.start(endpoint)
        if is_served:
            await endpoint.register_endpoint_instance()
        else:
            self.roles[name] = worker.role
            self._servers[name] = self._tasks.spawn(self._serve(name))
            self.serving.append(self._servers[name])
        if worker.role != "encode":  # only other workers call an encoder
            await register_model_card(
                endpoint, worker, self._info, self._model_files, self._parsers
            )

    async def _serve(self, name: str) -> Exception | None:
        """A failure ends the worker if the endpoint is active. Otherwise `register` reports it."""
        try:
            await self._endpoints[name].serve_endpoint(self._handlers[self.roles[name]].generate)
        except Exception as error:  # Dynamo raises no narrower type
            if name in self._active:
                raise
            logger.warning("Cannot serve dyn://%s: %s", name, error)
            return error
        return None

    async def deregister(self, name: str) -> None:
        if name not in self._registered:
            return
        endpoint = self._endpoints[name]
        self._active.discard(name)
        async with self._listing.withdrawing(name), _discovery_timeout():
            try:
                await deregister_endpoint(endpoint, self.roles[name])
            finally:  # so that a later `register` starts afresh
                self._registered.discard(name)
                for publisher in (self._cache, self._load, self._steps):
                    if publisher is not None:
                        publisher.stop(endpoint)

    async def deregister_all(self) -> None:
        await asyncio.gather(*map(self.deregister, list(self._registered)))

    async def wait_until_idle(self, role: Role, seconds: float) -> None:
        """Wait until this role's requests stream or have been handed over, or the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._handlers[role].num_starting:
                    await asyncio.sleep(0.01)
        await asyncio.sleep(_HANDOFF_SECONDS)

    async def wait_for_traffic(self, old: Role, new: Role, since: float) -> None:
        """Wait until a request has come for the new role, or the old one has gone quiet."""
        while self._handlers[new].last_arrival < since:
            quiet_at = self._handlers[old].last_arrival + _QUIET_SECONDS
            if time.monotonic() > min(quiet_at, since + _LOADING_SECONDS):
                return
            await asyncio.sleep(0.01)

    async def wait_closed(self) -> None:
        """After the runtime's shutdown: until the last open stream has ended."""
        if self.serving:
            await asyncio.wait(self.serving)


@contextlib.asynccontextmanager
async def _discovery_timeout() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_DISCOVERY_SECONDS):
            yield
    except TimeoutError:
        raise BatonError(f"Dynamo's discovery did not answer in {_DISCOVERY_SECONDS} s") from None
