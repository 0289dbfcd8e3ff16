"""How each of Baton's commands is asked to stop, and how it reports a failure."""

import asyncio
import contextlib
import errno
import io
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

from baton.contract import StartError
from baton.contract.background import OnFailure, start_thread
from baton.errors import BatonError
from baton.runtime.output import FLUSH_SECONDS, can_write, flush_outputs

ERROR_PREFIX = "error: "
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_T = TypeVar("_T")

_failures: list[str] = []


def exit_status(command: Callable[[], None]) -> int:
    """Run a command, and print an error that its user can act on without a traceback."""
    # Until `stop_event` takes over there is nothing to drain, and a download must not delay us.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(_report(_failures)))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command()
    except (BatonError, StartError) as error:
        _failures.append(str(error))
    except SystemExit:  # a command's own handler of SIGTERM may end it so
        if not _failures:
            raise
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        _failures.append(f"the path that begins with {str(error.filename)[:80]!r} is too long")
    except UnicodeEncodeError as error:  # the whole text stays out, since it may be a secret
        _failures.append(
            f"a value holds {error.object[error.start]!a}, which {error.encoding} cannot write; "
            "use a UTF-8 locale, such as LC_ALL=C.UTF-8, and whole characters"
        )
    flush_outputs()
    status = _report(_failures)
    _failures.clear()
    return status


def stop_on_failure(what: str) -> OnFailure:
    """For work that a command cannot do without. It stops as on SIGTERM, and reports the cause."""

    def stop(error: BaseException) -> None:
        _failures.append(f"{what} failed: {type(error).__name__}: {error}")
        os.kill(os.getpid(), signal.SIGTERM)

    return stop


def _report(failures: list[str]) -> int:
    if failures and can_write(2, FLUSH_SECONDS):  # a reader that has stopped must not keep us
        with contextlib.suppress(OSError):
            # In one write, or a line of Dynamo's threads could come before the line's end.
            print(f"{ERROR_PREFIX}{failures[0]}\n", end="", file=sys.stderr)
    return 1 if failures else 0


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
    start_thread("call", lambda: future.set_result(function(*arguments)), future.set_exception)
    return await asyncio.wrap_future(future)


async def first_of(*awaitables: Awaitable[object]) -> None:
    """Wait for one to end, raising what it raised. The rest are cancelled, unless shielded."""
    futures = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for future in futures:
            future.cancel()
        await asyncio.gather(*futures, return_exceptions=True)
    for future in done:
        future.result()
