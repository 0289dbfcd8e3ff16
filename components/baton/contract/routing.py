"""Exactly-once delivery of an engine's frames to the requests that wait for them."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from typing import Literal, Self

from msgspec.structs import replace

from baton.contract.messages import Abort, Command, End, Failure, Frame, Release, Tokens

MAX_UNREAD_FRAMES = 2**16
MIN_BACKLOG = 4  # unread frames, from which on a reader counts as behind

Watcher = Callable[[Frame], None]


class Stream:
    """One request's frames, in order. The last, and only the last, is an `End`."""

    def __init__(
        self, request_id: str, send: Callable[[Command], None], watcher: Watcher | None
    ) -> None:
        self.request_id = request_id
        self.next_number = 0
        self._send = send
        self._watcher = watcher
        self._frames: deque[Frame] = deque()
        self._arrived = asyncio.Event()
        self._ended = False
        self._aborted = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Frame:
        while not self._frames:
            if self._ended:
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        return self._frames.popleft()

    def with_backlog(
        self, frame: Tokens, stop_at: Callable[[Tokens], bool] | None = None
    ) -> Tokens:
        """If the reader is behind, add the waiting tokens to the frame that it has just read."""
        if len(self._frames) < MIN_BACKLOG or frame.logprobs is not None:
            return frame
        token_ids, last = list(frame.token_ids), frame
        while self._frames and isinstance(waiting := self._frames[0], Tokens):
            if waiting.choice != frame.choice or (stop_at and stop_at(waiting)):
                break
            self._frames.popleft()
            token_ids += waiting.token_ids
            last = waiting
        return replace(frame, token_ids=tuple(token_ids), finish=last.finish)

    def abort(self) -> None:
        """Give the request up. It still ends in one `End`. Safe at any time, and twice."""
        if self._aborted:
            return
        self._aborted = True
        if not self._ended:
            self._send(Abort(self.request_id))
        elif self._frames:
            self._frames.append(self._without_ticket(self._frames.pop()))

    def deliver(self, frame: Frame) -> None:
        self._frames.append(self._without_ticket(frame) if self._aborted else frame)
        self.next_number += 1
        self._ended = isinstance(frame, End)
        self._arrived.set()
        if len(self._frames) > MAX_UNREAD_FRAMES and not self._ended:  # nobody reads any more
            self.abort()
        if self._watcher is not None:
            self._watcher(self._frames[-1])

    def _without_ticket(self, frame: Frame) -> Frame:
        """Release an aborted request's ticket, which would hold its blocks until it expires."""
        if isinstance(frame, End) and frame.ticket is not None:
            self._send(Release(frame.ticket))
            return End(frame.request_id, frame.number, "cancelled")
        return frame


class FrameRouter:
    """Drops and counts duplicate or late frames, and ends a request whose frames have a gap."""

    def __init__(self, send: Callable[[Command], None]) -> None:
        self.dropped: Counter[Literal["duplicate", "late"]] = Counter()
        self._send = send
        self._streams: dict[str, Stream] = {}

    def open(self, request_id: str, watcher: Watcher | None = None) -> Stream:
        if request_id in self._streams:
            raise ValueError(f"request id {request_id!r} is already in use")
        stream = self._streams[request_id] = Stream(request_id, self._send, watcher)
        return stream

    def route(self, frame: Frame) -> None:
        stream = self._streams.get(frame.request_id)
        if stream is None:
            self.dropped["late"] += 1
        elif frame.number < stream.next_number:
            self.dropped["duplicate"] += 1
        elif frame.number > stream.next_number:
            stream.abort()
            gap = f"frame {frame.number} arrived where frame {stream.next_number} was due"
            self.fail(frame.request_id, Failure("protocol", gap))
        else:
            if isinstance(frame, End):
                del self._streams[frame.request_id]
            stream.deliver(frame)

    def fail(self, request_id: str, failure: Failure) -> None:
        stream = self._streams.pop(request_id)
        stream.deliver(End(request_id, stream.next_number, "error", failure))

    def fail_all(self, failure: Failure) -> None:
        for request_id in list(self._streams):
            self.fail(request_id, failure)
