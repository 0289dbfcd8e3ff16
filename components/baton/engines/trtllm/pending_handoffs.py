"""The prefill side of a handoff: whether the engine may still hold blocks for a pull."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

from baton.engines.trtllm.output_batcher import OutputBatcher

_POLL_SECONDS = 0.25


class PendingHandoffs:
    """TensorRT-LLM does not say when a pull has ended, so this count errs on the high side.

    A handoff counts until its timeout, or until an idle engine uses no more blocks than it did
    before its first request. Use it on the event loop only.
    """

    def __init__(self, batcher: OutputBatcher, timeout_seconds: float) -> None:
        self._batcher = batcher
        self._timeout_seconds = timeout_seconds
        self._issued_at: deque[float] = deque()

    def add(self) -> None:
        self._issued_at.append(time.monotonic())
        self._batcher.pending_handoffs = len(self._issued_at)

    async def watch(self, is_pool_empty: Callable[[], Awaitable[bool]]) -> None:
        """`is_pool_empty` reports on a time after it was called, and is False if it cannot tell."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if not self._issued_at:
                continue
            now = time.monotonic()
            self._drop_before(now - self._timeout_seconds)
            # Wait a while after the latest handoff, so that a busy engine is rarely probed.
            is_quiet = bool(self._issued_at) and self._issued_at[-1] < now - _POLL_SECONDS
            if is_quiet and await is_pool_empty():
                self._drop_before(now)

    def _drop_before(self, moment: float) -> None:
        while self._issued_at and self._issued_at[0] < moment:
            self._issued_at.popleft()
        if self._batcher.pending_handoffs != len(self._issued_at):
            self._batcher.pending_handoffs = len(self._issued_at)
            self._batcher.schedule()
