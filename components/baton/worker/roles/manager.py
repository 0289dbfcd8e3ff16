"""Changes a running worker's role. See docs/guides/operate.md."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from baton.contract import EngineInfo
from baton.contract.background import Tasks
from baton.errors import BatonError
from baton.runtime.listing import Listing
from baton.settings.resolve import ResolvedWorker
from baton.settings.worker import CHANGEABLE_ROLES, Role
from baton.worker.roles.coordinator import PAUSE_SECONDS, RoleCoordinator
from baton.worker.roles.endpoints import RoleEndpoints
from baton.worker.roles.profile import WorkerProfile
from baton.worker.roles.rules import change_problem, endpoint_for, stop_problem, strands_prefills

logger = logging.getLogger(__name__)

_OVERLAP_SECONDS = 0.2  # for frontends to route to the new role
_RETRY_SECONDS = 1
_STOPPING_SECONDS = 120  # in case the supervisor that announced a stop never sends the signal


class RoleManager:
    def __init__(
        self,
        worker: ResolvedWorker,
        info: EngineInfo,
        endpoints: RoleEndpoints,
        coordinator: RoleCoordinator,
        profile_of: Callable[[ResolvedWorker], WorkerProfile],
        announce: Callable[[Role], None],
        listing: Listing,
        tasks: Tasks,
    ) -> None:
        self._worker = worker
        self._refusals = info.role_refusals
        self._endpoints = endpoints
        self._coordinator = coordinator
        self._profile_of = profile_of
        self._announce = announce
        self._listing = listing
        self._tasks = tasks
        self._call_lock = asyncio.Lock()
        self._registration_lock = asyncio.Lock()
        self._is_draining = False
        coordinator.pause_own_prefill = self._pause_prefill

    async def change(self, arguments: dict[str, Any]) -> dict[str, str]:
        role = arguments.get("role")
        if role not in CHANGEABLE_ROLES:
            raise BatonError(f"`role` must be one of {', '.join(CHANGEABLE_ROLES)}")
        if self._worker.role == "encode":
            raise BatonError("an encode worker has not loaded the language model")
        if reason := self._refusals.get(role):
            raise BatonError(reason)
        async with self._call_lock:
            previous = self._worker.role
            if role != previous:
                if (state := self._coordinator.state) != "ready":
                    raise BatonError(f"the worker is {state}")
                async with self._coordinator.change_lock() as others:
                    await self._switch(self._with_role(role, others), others)
        return {"previous": previous, "role": role}

    async def prepare_stop(self, arguments: dict[str, Any]) -> dict[str, str | None]:
        """Check that the model can do without this worker, and keep others from relying on it.

        It takes the same lock as a change of role, so the two cannot both pass their checks.
        """
        async with self._call_lock:
            self._coordinator.stopping_until = 0
            if arguments.get("cancel"):
                return {"problem": None}
            try:
                async with self._coordinator.change_lock() as others:
                    problem = stop_problem(self._coordinator.own, others)
                    if problem is None:
                        self._coordinator.stopping_until = time.monotonic() + _STOPPING_SECONDS
            except BatonError as error:
                problem = str(error)
        return {"problem": problem}

    async def deregister_all(self) -> None:
        """Deregister every endpoint permanently, even if a role change is under way."""
        self._is_draining = True
        async with self._registration_lock:
            await self._endpoints.deregister_all()

    def _with_role(self, role: Role, others: list[WorkerProfile]) -> ResolvedWorker:
        endpoint = endpoint_for(role, self._endpoints.roles, others)
        new = dataclasses.replace(self._worker, role=role, endpoint=endpoint)
        if problem := change_problem(self._coordinator.own, self._profile_of(new), others):
            raise BatonError(problem)
        return new

    async def _switch(self, new: ResolvedWorker, others: list[WorkerProfile]) -> None:
        old, began = self._worker, time.monotonic()
        async with self._registration_lock:
            if self._is_draining:
                raise BatonError("the worker is draining")
            await self._endpoints.register(new)
            self._set_role(new)
        async with contextlib.AsyncExitStack() as stack:
            await asyncio.sleep(_OVERLAP_SECONDS)
            if not any(other.answers for other in others):
                # A frontend loads the tokenizer for a role's first worker, which may take longer.
                await self._endpoints.wait_for_traffic(old.role, new.role, began)
            if strands_prefills(old.role, new.role, others):
                try:
                    await stack.enter_async_context(self._coordinator.pause_all_prefill())
                except Exception as error:  # Dynamo raises no narrower type
                    await self._switch_back(old, new)
                    raise BatonError(f"a prefill worker cannot step aside: {error}") from None
            async with self._registration_lock:
                await self._endpoints.deregister(old.endpoint)
        logger.info("Changed role from %s to %s, at dyn://%s", old.role, new.role, new.endpoint)

    async def _switch_back(self, old: ResolvedWorker, new: ResolvedWorker) -> None:
        async with self._registration_lock:
            self._set_role(old)
            with contextlib.suppress(Exception):  # the first failure is the one to report
                await self._endpoints.deregister(new.endpoint)

    def _set_role(self, worker: ResolvedWorker) -> None:
        self._worker, self._coordinator.own = worker, self._profile_of(worker)
        self._announce(worker.role)

    @contextlib.asynccontextmanager
    async def _pause_prefill(self) -> AsyncIterator[None]:
        """Dynamo fails a request whose prefill ends after the last decode worker has left."""
        worker = self._worker
        if worker.role != "prefill":
            yield
            return
        try:
            async with self._registration_lock:
                await self._endpoints.deregister(worker.endpoint)
            await self._endpoints.wait_until_idle("prefill", PAUSE_SECONDS)
            yield
        finally:
            if problem := await self._resume_prefill(worker):
                logger.error("This worker is unlisted, and will try again: %s", problem)
                self._listing.set_endpoint_served(is_served=False)
                self._tasks.spawn(self._retry_resuming(worker))

    async def _resume_prefill(self, worker: ResolvedWorker) -> str | None:
        """Return the problem, if any."""
        async with self._registration_lock:
            if self._worker is worker and not self._is_draining:
                try:
                    await self._endpoints.register(worker)
                except BatonError as error:
                    return str(error)
        return None

    async def _retry_resuming(self, worker: ResolvedWorker) -> None:
        while await self._resume_prefill(worker):
            await asyncio.sleep(_RETRY_SECONDS)
        self._listing.set_endpoint_served(is_served=True)
