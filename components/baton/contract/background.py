"""Threads and tasks whose owner learns when they fail.

Every part of Baton starts its background work with these. They are here because the contract's
clients need them too, and the contract imports nothing else of Baton's.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from queue import Queue
from threading import Lock, Thread  # noqa: TID251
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


class DaemonPool:
    """A thread pool whose calls may hang: Python waits at its exit for a `ThreadPoolExecutor`'s."""

    def __init__(self, name: str, max_threads: int = 1) -> None:
        self._name = name
        self._max_threads = max_threads
        self._threads: list[Thread] = []
        self._calls: Queue[tuple[Future[Any], Callable[[], object]] | None] = Queue()
        self._lock = Lock()
        self._submitted = self._finished = 0
        self._closed = False

    def submit(self, function: Callable[..., _T], *arguments: object) -> Future[_T]:
        """Raise `RuntimeError` if the call needs a new thread, and the system refuses one."""
        future: Future[_T] = Future()
        with self._lock:
            all_busy = self._submitted - self._finished >= len(self._threads)
            if all_busy and len(self._threads) < self._max_threads:
                thread = Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
            self._submitted += 1
        self._calls.put((future, lambda: function(*arguments)))
        return future

    def thread_progress(self) -> dict[str, int]:
        """The number of finished calls, while others are unfinished."""
        with self._lock:
            return {self._name: self._finished} if self._finished < self._submitted else {}

    def close(self, wait_seconds: float = 0) -> None:
        """Cancel the calls that have not begun, and wait at most that long for the others."""
        self._closed = True
        for _ in self._threads:
            self._calls.put(None)
        deadline = time.monotonic() + wait_seconds
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while (call := self._calls.get()) is not None:
            self._run(*call)
            del call  # an idle thread must not keep the last call's arguments alive

    def _run(self, future: Future[Any], function: Callable[[], object]) -> None:
        if self._closed:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
        with self._lock:
            self._finished += 1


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
