"""How each of Baton's commands is asked to stop, and how it reports a failure."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

from baton.contract import StartError
from baton.errors import BatonError

ERROR_PREFIX = "error: "
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_T = TypeVar("_T")


def exit_status(command: Callable[[], None]) -> int:
    """Run a command, and print an error that its user can act on without a traceback."""
    # Until `stop_event` takes over there is nothing to drain, and a download must not delay us.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    try:
        command()
    except (BatonError, StartError) as error:
        print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
        return 1
    return 0


def stop_event() -> asyncio.Event:
    """An event that SIGINT and SIGTERM set."""
    stop = asyncio.Event()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def in_thread(function: Callable[..., _T], *arguments: object) -> _T:
    """Unlike `asyncio.to_thread`, a call that hangs holds up neither other calls nor the exit."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


async def first_of(*awaitables: Awaitable[object]) -> None:
    """Wait for one to end, raising what it raised. The rest are cancelled, unless shielded."""
    futures = [asyncio.ensure_future(each) for each in awaitables]
    try:
        done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for future in futures:
            future.cancel()
        await asyncio.gather(*futures, return_exceptions=True)
    for future in done:
        future.result()
