"""How the workers of one model compare settings and agree on role changes, across hosts."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
from dynamo.runtime import Client, Context, DistributedRuntime

from baton.contract.background import Tasks
from baton.errors import BatonError
from baton.runtime.members import Membership
from baton.worker.roles.mismatches import check_routable, mismatch_warning
from baton.worker.roles.profile import WorkerProfile
from baton.worker.roles.rules import first_endpoint

logger = logging.getLogger(__name__)

_DISCOVERY_SECONDS = 0.2
_ANSWER_SECONDS = 2
_CONNECT_SECONDS = 30
_LOCK_SECONDS = 30
PAUSE_SECONDS = 30

# Within this block a prefill worker is deregistered and has no open request.
PausePrefill = Callable[[], contextlib.AbstractAsyncContextManager[None]]


class RoleCoordinator:
    _client: Client
    pause_own_prefill: PausePrefill = contextlib.nullcontext

    def __init__(
        self, runtime: DistributedRuntime, own: WorkerProfile, membership: Membership, tasks: Tasks
    ) -> None:
        self.own = own
        self.stopping_until = 0.0  # on the monotonic clock; until then no worker relies on this one
        self._tasks = tasks
        self._membership = membership
        self._endpoint = runtime.endpoint(f"{own.endpoint.partition('.')[0]}.baton.profile")
        self._own_id = self._endpoint.connection_id()
        self._changing = False
        self._warned_of: set[int] = set()

    @property
    def state(self) -> str:
        state = self._membership.state
        return "stopping" if state == "ready" and time.monotonic() < self.stopping_until else state

    async def join(self, *, may_move: bool) -> None:
        """Raise if Dynamo would leave this worker without traffic; warn of those that differ.

        With `may_move`, `own` may have another endpoint afterwards.
        """
        # Served first: of two workers that start together, at least one then sees the other.
        self._tasks.spawn(self._endpoint.serve_endpoint(self._answer))
        try:
            self._client = await asyncio.wait_for(self._endpoint.client(), _CONNECT_SECONDS)
        except Exception as error:  # Dynamo raises no narrower type
            raise BatonError(
                f"cannot open Dynamo's request plane: {str(error) or 'timed out'}"
            ) from None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                while self._own_id not in self._client.instance_ids():
                    await asyncio.sleep(0.01)
        await asyncio.sleep(_DISCOVERY_SECONDS)
        others = await self._ask_all()
        if may_move:
            endpoint = first_endpoint(self.own, list(others.values()))
            self.own = msgspec.structs.replace(self.own, endpoint=endpoint)
        for worker_id, other in others.items():
            check_routable(self.own, other, worker_id)
        # A worker compares only as it joins, so those that came earlier are told of a difference.
        differing = [
            worker_id for worker_id, other in others.items() if self._warn_of(other, worker_id)
        ]
        body = {"joining": msgspec.to_builtins(self.own), "worker_id": self._own_id}
        await asyncio.gather(*(self._ask(worker_id, body) for worker_id in differing))

    def _warn_of(self, other: WorkerProfile, worker_id: int) -> bool:
        """Whether the other worker differs from this one. It is logged once."""
        warning = mismatch_warning(self.own, other, worker_id)
        if warning and worker_id not in self._warned_of:
            self._warned_of.add(worker_id)
            logger.warning("%s", warning)
        return warning is not None

    @contextlib.asynccontextmanager
    async def change_lock(self) -> AsyncIterator[list[WorkerProfile]]:
        """Yield the other workers, none of which changes its role until the block ends.

        A worker sets `changing` before it reads the others' flags, so no two hold the lock at once.
        """
        try:
            yield await self._acquire_change_lock()
        finally:
            self._changing = False

    async def _acquire_change_lock(self) -> list[WorkerProfile]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LOCK_SECONDS):
                while True:
                    self._changing = True
                    others = await self._ask_all()
                    contenders = [
                        worker_id for worker_id, other in others.items() if other.changing
                    ]
                    if not contenders:
                        return list(others.values())
                    self._changing = self._own_id < min(contenders)  # the lowest id goes first
                    await asyncio.sleep(random.uniform(0.01, 0.05))
        raise BatonError(f"other workers have been changing their roles for {_LOCK_SECONDS} s")

    @contextlib.asynccontextmanager
    async def pause_all_prefill(self) -> AsyncIterator[None]:
        """Within this block no request is at a prefill worker, this one included."""
        others = await self._ask_all()
        asked = {
            worker_id: Context() for worker_id, other in others.items() if other.role == "prefill"
        }

        async def ask(worker_id: int) -> None:
            with contextlib.suppress(Exception):  # a dead worker has no open request either
                async with asyncio.timeout(PAUSE_SECONDS + _ANSWER_SECONDS):
                    body, context = {"step_aside": True}, asked[worker_id]
                    answers = await self._client.direct(body, worker_id, False, context)
                    streams.append(answers)
                    if failure := (await anext(answers)).get("failure"):
                        failures.append(f"the worker {worker_id}: {failure}")

        failures: list[str] = []
        streams: list[object] = []  # a worker stays paused while its stream is open
        try:
            async with contextlib.AsyncExitStack() as stack:
                await asyncio.gather(
                    stack.enter_async_context(self.pause_own_prefill()), *map(ask, asked)
                )
                if failures:
                    raise BatonError(failures[0])
                yield
        finally:
            for context in asked.values():
                context.stop_generating()

    async def _stay_paused(self, context: Context, answers: asyncio.Queue[dict[str, str]]) -> None:
        """A failure is the caller's to report: it is no reason for this worker to end."""
        try:
            async with self.pause_own_prefill():
                answers.put_nowait({})
                with contextlib.suppress(TimeoutError):  # the caller may freeze
                    await asyncio.wait_for(context.async_killed_or_stopped(), 2 * PAUSE_SECONDS)
        except Exception as error:  # Dynamo raises no narrower type
            logger.warning("Cannot step aside for a change of role: %s", error)
            answers.put_nowait({"failure": str(error) or repr(error)})

    async def _answer(self, body: dict[str, Any], context: Context) -> AsyncIterator[object]:
        if body.get("step_aside"):
            answers: asyncio.Queue[dict[str, str]] = asyncio.Queue()
            # A task, since Dynamo abandons the generator of a caller that left.
            paused = self._tasks.spawn(self._stay_paused(context, answers))
            yield await answers.get()
            await asyncio.shield(paused)
            return
        if joining := body.get("joining"):
            self._warn_of(msgspec.convert(joining, WorkerProfile), body["worker_id"])
        profile = msgspec.structs.replace(self.own, state=self.state, changing=self._changing)
        yield msgspec.to_builtins(profile)

    async def _ask_all(self) -> dict[int, WorkerProfile]:
        """The other workers of this model that answer and are not draining."""
        worker_ids = [
            worker_id for worker_id in self._client.instance_ids() if worker_id != self._own_id
        ]
        others = await asyncio.gather(*(self._ask(worker_id, {}) for worker_id in worker_ids))
        return {
            worker_id: other
            for worker_id, other in zip(worker_ids, others, strict=True)
            if other and other.model_name == self.own.model_name and other.state != "draining"
        }

    async def _ask(self, worker_id: int, body: dict[str, Any]) -> WorkerProfile | None:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answers = await self._client.direct(body, worker_id, annotated=False)
                return msgspec.convert(await anext(answers), WorkerProfile)
        except Exception as error:  # Dynamo raises no narrower type; the worker may have died
            logger.debug("Worker %d did not describe itself: %r", worker_id, error)
            return None
