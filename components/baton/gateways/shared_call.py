"""One result for all who ask within a while."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedCall(Generic[T]):
    """Callers share a call that is under way, and its result for `seconds`. No failure is kept."""

    def __init__(self, call: Callable[[], Coroutine[Any, Any, T]], seconds: float) -> None:
        self._call = call
        self._seconds = seconds
        self._task: asyncio.Task[T] | None = None
        self._expires_at = 0.0

    async def __call__(self) -> T:
        if self._task is None or (self._task.done() and time.monotonic() >= self._expires_at):
            self._task = asyncio.create_task(self._run())
            # Every caller may have left by the time that it fails.
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._task)

    def expire_if_older(self, seconds: float) -> None:
        if time.monotonic() > self._expires_at - self._seconds + seconds:
            self._expires_at = 0.0

    async def _run(self) -> T:
        result = await self._call()
        self._expires_at = time.monotonic() + self._seconds
        return result
