"""The worker's side of the contract: one interface, wherever the engine runs."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Self

from msgspec.structs import replace

from baton.contract.codec import CodecError
from baton.contract.engine import StartError
from baton.contract.limits import refusal
from baton.contract.messages import (
    CacheCleared,
    ClearCache,
    Command,
    EngineFailed,
    EngineInfo,
    EngineSpec,
    Failure,
    Heartbeat,
    LoadSnapshot,
    Message,
    OutputBatch,
    Release,
    Request,
    Shutdown,
    Ticket,
    UpdateWeights,
    WeightsUpdated,
)
from baton.contract.routing import FrameRouter, Stream, Watcher

logger = logging.getLogger(__name__)


class EngineClient(ABC):
    """Use it from one event loop: `client = await SomeClient.start(spec)`."""

    info: EngineInfo

    def __init__(self) -> None:
        self.load = LoadSnapshot()
        self.heartbeats = 0
        self.progress: int | None = None  # in the latest heartbeat
        self.thread_progress: dict[str, int] = {}  # likewise
        self._frame_router = FrameRouter(self._send_if_alive)
        self.dropped_frames = self._frame_router.dropped
        self._listeners: list[Callable[[OutputBatch], None]] = []
        self._watch: Callable[[Request], Watcher | None] = lambda _: None
        self._pending_clears: deque[asyncio.Future[CacheCleared]] = deque()
        self._pending_updates: deque[asyncio.Future[WeightsUpdated]] = deque()
        self._started = asyncio.Event()
        self._ended = asyncio.Event()
        self._end_cause = ""

    @classmethod
    async def start(cls, spec: EngineSpec) -> Self:
        """Return once the engine is warm. Raise `StartError` with the cause if it never is."""
        client = cls()
        try:
            await client._launch(spec)
            await client._started.wait()
            if client._ended.is_set():
                raise StartError(client._end_cause)
        except BaseException:
            await client.close()
            raise
        return client

    def submit(self, request: Request) -> Stream:
        """Send a request. Whatever goes wrong with it is its stream's terminal frame."""
        stream = self._frame_router.open(request.request_id, self._watch(request))
        if failure := self._try_to_send(request):
            self._frame_router.fail(request.request_id, failure)
            if (ticket := request.ticket or request.image_ticket) is not None:
                self.release(ticket)
        return stream

    def release(self, ticket: Ticket) -> None:
        """Free the blocks behind a ticket that will not be submitted."""
        self._send_if_alive(Release(ticket))

    async def clear_cache(self) -> CacheCleared:
        """Return once the listeners have seen the blocks go."""
        if self._ended.is_set():
            return CacheCleared(refusal=self._end_cause)
        cleared: asyncio.Future[CacheCleared] = asyncio.Future()
        self._pending_clears.append(cleared)
        self._send(ClearCache())
        return await asyncio.shield(cleared)

    async def update_weights(self, folder: str) -> WeightsUpdated:
        """Submit nothing until this returns. `info` then has the new layout."""
        if problem := self._end_cause if self._ended.is_set() else self.info.update_refusal:
            return WeightsUpdated(self.info.layout, problem)
        try:
            self._send(UpdateWeights(folder))
        except CodecError as error:
            return WeightsUpdated(self.info.layout, str(error))
        updated: asyncio.Future[WeightsUpdated] = asyncio.Future()
        self._pending_updates.append(updated)
        return await asyncio.shield(updated)

    def watch_requests(self, watch: Callable[[Request], Watcher | None]) -> None:
        """Call `watch` for each later request, and what it returns with each of its frames."""
        self._watch = watch

    def add_listener(self, listener: Callable[[OutputBatch], None]) -> None:
        """Show every later batch to `listener`, before its frames reach their streams."""
        self._listeners.append(listener)

    async def wait_ended(self) -> str:
        """Wait until the engine has died or been closed, and return the cause."""
        await self._ended.wait()
        return self._end_cause

    def give_up(self, cause: str) -> None:
        """Treat a hung engine as dead. Its requests end at once; the caller must still `close`."""
        self._send_if_alive(Shutdown())
        self._end(cause)

    async def close(self) -> None:
        """Stop the engine. Requests that are still open end in an error."""
        self.give_up("the engine was shut down")
        await self._join()

    @abstractmethod
    async def _launch(self, spec: EngineSpec) -> None: ...

    @abstractmethod
    def _send(self, command: Command) -> None: ...

    @abstractmethod
    async def _join(self) -> None: ...

    def _try_to_send(self, request: Request) -> Failure | None:
        if self._ended.is_set():
            return Failure("engine_dead", self._end_cause)
        if problem := refusal(request, self.info):
            return Failure("invalid_request", problem)
        try:
            self._send(request)
        except CodecError as error:
            return Failure("invalid_request", str(error))
        return None

    def _send_if_alive(self, command: Command) -> None:
        if not self._ended.is_set():
            self._send(command)

    def _receive(self, message: Message) -> None:
        match message:
            case OutputBatch():
                self._receive_batch(message)
            case Heartbeat():
                self.heartbeats += 1
                self.progress, self.thread_progress = message.progress, message.threads
            case EngineInfo():
                self.info = message
                self._started.set()
            case EngineFailed():
                self._end(message.message)
            case _:
                self._end(f"the engine sent a {type(message).__name__}, which only a worker may")

    def _receive_batch(self, batch: OutputBatch) -> None:
        if batch.load is not None:
            self.load = batch.load
        for listener in self._listeners:
            try:
                listener(batch)
            except Exception:  # a broken publisher must not cost a request its frames
                logger.exception("A listener failed on an output batch")
        for frame in batch.frames:
            self._frame_router.route(frame)
        for cleared in batch.cleared:
            if self._pending_clears:
                self._pending_clears.popleft().set_result(cleared)
        for updated in batch.updated:
            self.info = replace(self.info, layout=updated.layout)
            if self._pending_updates:
                self._pending_updates.popleft().set_result(updated)

    def _fail(self, error: BaseException) -> None:
        """For the failure of a thread or task without which the engine cannot be reached."""
        logger.error("The engine's client failed", exc_info=error)
        self.give_up(f"the engine's client failed: {type(error).__name__}: {error}")

    def _end(self, cause: str) -> None:
        if not self._ended.is_set():
            self._end_cause = cause
            self._ended.set()
            self._started.set()
            self._frame_router.fail_all(Failure("engine_dead", cause))
            while self._pending_clears:
                self._pending_clears.popleft().set_result(CacheCleared(refusal=cause))
            while self._pending_updates:
                self._pending_updates.popleft().set_result(WeightsUpdated(self.info.layout, cause))
