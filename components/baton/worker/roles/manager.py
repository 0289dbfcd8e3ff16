"""Changes a running worker's role. See docs/roles.md."""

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
from baton.worker.roles.coordinator import ASIDE_SECONDS, Peers
from baton.worker.roles.endpoints import Posts
from baton.worker.roles.profile import Profile
from baton.worker.roles.rules import change_problem, endpoint_for, stop_problem, strands_prefills

logger = logging.getLogger(__name__)

_OVERLAP_SECONDS = 0.2  # for frontends to route to the new role
_RETRY_SECONDS = 1
_STOPPING_SECONDS = 120  # in case the supervisor that announced a stop never sends the signal


class Roles:
    def __init__(
        self,
        worker: ResolvedWorker,
        info: EngineInfo,
        posts: Posts,
        peers: Peers,
        profile_of: Callable[[ResolvedWorker], Profile],
        announce: Callable[[Role], None],
        listing: Listing,
        tasks: Tasks,
    ) -> None:
        self._worker = worker
        self._refusals = info.role_refusals
        self._posts = posts
        self._peers = peers
        self._profile_of = profile_of
        self._announce = announce
        self._listing = listing
        self._tasks = tasks
        self._one_at_a_time = asyncio.Lock()
        self._moving = asyncio.Lock()
        self._is_leaving = False
        peers.step_aside = self._step_aside

    async def change(self, arguments: dict[str, Any]) -> dict[str, str]:
        role = arguments.get("role")
        if role not in CHANGEABLE_ROLES:
            raise BatonError(f"`role` must be one of {', '.join(CHANGEABLE_ROLES)}")
        if self._worker.role == "encode":
            raise BatonError("an encode worker has not loaded the language model")
        if reason := self._refusals.get(role):
            raise BatonError(reason)
        async with self._one_at_a_time:
            previous = self._worker.role
            if role != previous:
                if (state := self._peers.state) != "ready":
                    raise BatonError(f"the worker is {state}")
                async with self._peers.turn() as peers:
                    await self._move(self._planned(role, peers), peers)
        return {"previous": previous, "role": role}

    async def prepare_stop(self, arguments: dict[str, Any]) -> dict[str, str | None]:
        """Check that the model can do without this worker, and keep others from relying on it.

        It takes the same lock as a change of role, so the two cannot both pass their checks.
        """
        async with self._one_at_a_time:
            self._peers.stopping_until = 0
            if arguments.get("cancel"):
                return {"problem": None}
            try:
                async with self._peers.turn() as peers:
                    problem = stop_problem(self._peers.own, peers)
                    if problem is None:
                        self._peers.stopping_until = time.monotonic() + _STOPPING_SECONDS
            except BatonError as error:
                problem = str(error)
        return {"problem": problem}

    async def leave(self) -> None:
        """Deregister every endpoint permanently, even if a role change is under way."""
        self._is_leaving = True
        async with self._moving:
            await self._posts.leave_all()

    def _planned(self, role: Role, peers: list[Profile]) -> ResolvedWorker:
        endpoint = endpoint_for(role, self._posts.roles, peers)
        new = dataclasses.replace(self._worker, role=role, endpoint=endpoint)
        if problem := change_problem(self._peers.own, self._profile_of(new), peers):
            raise BatonError(problem)
        return new

    async def _move(self, new: ResolvedWorker, peers: list[Profile]) -> None:
        old, began = self._worker, time.monotonic()
        async with self._moving:
            if self._is_leaving:
                raise BatonError("the worker is draining")
            await self._posts.take(new)
            self._become(new)
        async with contextlib.AsyncExitStack() as stack:
            await asyncio.sleep(_OVERLAP_SECONDS)
            if not any(peer.answers for peer in peers):
                # A frontend loads the tokenizer for a role's first worker, which may take longer.
                await self._posts.wait_for_traffic(old.role, new.role, began)
            if strands_prefills(old.role, new.role, peers):
                try:
                    await stack.enter_async_context(self._peers.prefill_aside())
                except Exception as error:  # Dynamo raises no narrower type
                    await self._move_back(old, new)
                    raise BatonError(f"a prefill worker cannot step aside: {error}") from None
            async with self._moving:
                await self._posts.leave(old.endpoint)
        logger.info("Changed role from %s to %s, at dyn://%s", old.role, new.role, new.endpoint)

    async def _move_back(self, old: ResolvedWorker, new: ResolvedWorker) -> None:
        async with self._moving:
            self._become(old)
            with contextlib.suppress(Exception):  # the first failure is the one to report
                await self._posts.leave(new.endpoint)

    def _become(self, worker: ResolvedWorker) -> None:
        self._worker, self._peers.own = worker, self._profile_of(worker)
        self._announce(worker.role)

    @contextlib.asynccontextmanager
    async def _step_aside(self) -> AsyncIterator[None]:
        """Dynamo fails a request whose prefill ends after the last decode worker has left."""
        worker = self._worker
        if worker.role != "prefill":
            yield
            return
        try:
            async with self._moving:
                await self._posts.leave(worker.endpoint)
            await self._posts.wait_until_idle("prefill", ASIDE_SECONDS)
            yield
        finally:
            if problem := await self._come_back(worker):
                logger.error("This worker is unlisted, and will try again: %s", problem)
                self._listing.set_endpoint_served(is_served=False)
                self._tasks.spawn(self._keep_coming_back(worker))

    async def _come_back(self, worker: ResolvedWorker) -> str | None:
        """Return the problem, if any."""
        async with self._moving:
            if self._worker is worker and not self._is_leaving:
                try:
                    await self._posts.take(worker)
                except BatonError as error:
                    return str(error)
        return None

    async def _keep_coming_back(self, worker: ResolvedWorker) -> None:
        while await self._come_back(worker):
            await asyncio.sleep(_RETRY_SECONDS)
        self._listing.set_endpoint_served(is_served=True)
