"""Holds an asynchronous resource for blocking code, which may itself be inside an event loop."""

import asyncio
import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Self, TypeVar

from baton.contract.background import start_thread
from baton.errors import BatonError

logger = logging.getLogger(__name__)

Resource = TypeVar("Resource")
Item = TypeVar("Item")


class BlockingPortal(Generic[Resource]):
    """Holds a context manager open, on an event loop and a thread of its own. Thread-safe."""

    def __init__(self, manager: AbstractAsyncContextManager[Resource], name: str) -> None:
        """Return once it is entered. `name` is for the thread, and for errors."""
        self._name = name
        self._lock = threading.RLock()  # the garbage collector may call `close` from anywhere
        self._is_closed = False
        self._entered: Future[Resource] = Future()
        self._loop = asyncio.new_event_loop()
        self._holding = self._loop.create_task(self._hold(manager))
        self._thread = start_thread(f"baton-{name}", self._run, self._fail)
        try:
            self.resource = self._entered.result()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def iterate(
        self, work: Callable[[Callable[[Item], None]], Coroutine[Any, Any, None]]
    ) -> Generator[Item, None, None]:
        """Yield what `work` passes to its argument. Leaving early, or Ctrl-C, cancels `work`."""
        items: queue.Queue[tuple[Item] | None] = queue.Queue()
        with self._lock:
            if self._is_closed or not self._thread.is_alive():  # a fork has no such thread
                raise BatonError(f"this {self._name} is closed")
            working = asyncio.run_coroutine_threadsafe(
                work(lambda item: items.put((item,))), self._loop
            )
        try:
            working.add_done_callback(lambda _: items.put(None))
            while boxed := items.get():
                yield boxed[0]
            if working.cancelled():
                raise BatonError(f"this {self._name} is closed")
            working.result()
        finally:
            working.cancel()

    def close(self) -> None:
        """Leave the context, and cancel whatever else is still running. Safe to call twice."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                with contextlib.suppress(RuntimeError):  # the loop has ended with a failed start
                    self._loop.call_soon_threadsafe(self._holding.cancel)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    async def _hold(self, manager: AbstractAsyncContextManager[Resource]) -> None:
        try:
            async with manager as resource:
                self._entered.set_result(resource)
                await asyncio.Future()
        except Exception as error:
            if self._entered.done():
                raise
            self._entered.set_exception(error)

    def _fail(self, error: BaseException) -> None:
        """The loop's end has cancelled all work, and `iterate` refuses more."""
        if self._entered.done():
            logger.error("The %s failed", self._name, exc_info=error)
        else:
            self._entered.set_exception(error)

    def _run(self) -> None:
        async def until_left() -> None:
            with contextlib.suppress(asyncio.CancelledError):
                await self._holding

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_left())
