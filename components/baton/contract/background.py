"""Threads and tasks whose owner learns when they fail.

Every part of Baton starts its background work with these. They are here because the contract's
clients need them too, and the contract imports nothing else of Baton's.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from threading import Thread  # noqa: TID251
from typing import Any, NoReturn, TypeVar

logger = logging.getLogger(__name__)

OnFailure = Callable[[BaseException], object]

_T = TypeVar("_T")


def start_thread(name: str, target: Callable[[], object], on_failure: OnFailure) -> Thread:
    """Start a daemon thread. If `target` raises, `on_failure` gets the error, on that thread."""

    def run() -> None:
        try:
            target()
        except BaseException as error:
            on_failure(error)

    thread = Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


class Tasks:
    """Keeps tasks alive until they end, and passes their failures on. Use it on one event loop.

    The owner either gives `on_failure`, or awaits `failed` beside its own work. Unlike a task
    group, this can outlive the function that made it, and one failure cancels nothing.
    """

    def __init__(self, on_failure: OnFailure | None = None) -> None:
        self._on_failure = on_failure
        self._running: set[asyncio.Future[Any]] = set()
        self._errors: list[BaseException] = []
        self._has_failed = asyncio.Event()

    def spawn(self, work: Awaitable[_T]) -> "asyncio.Future[_T]":
        task = asyncio.ensure_future(work)
        self._running.add(task)
        task.add_done_callback(self._reap)
        return task

    async def failed(self) -> NoReturn:
        """Wait for the first failure, and raise it."""
        await self._has_failed.wait()
        raise self._errors[0]

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _reap(self, task: "asyncio.Future[Any]") -> None:
        self._running.discard(task)
        if task.cancelled() or (error := task.exception()) is None:
            return
        if self._on_failure is not None:
            self._on_failure(error)
        elif self._errors:
            logger.error("Another background task has failed too", exc_info=error)
        else:
            self._errors.append(error)
            self._has_failed.set()
