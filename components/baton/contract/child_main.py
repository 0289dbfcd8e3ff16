"""The engine's end of `ChildProcessClient`."""

import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from msgspec.structs import replace

from baton.contract.background import start_thread
from baton.contract.codec import StreamDecoder, encode_framed
from baton.contract.engine import Engine, host_engine
from baton.contract.log_format import start_logging
from baton.contract.messages import (
    Command,
    EngineFailed,
    EngineSpec,
    Heartbeat,
    Message,
    Report,
    Shutdown,
)

logger = logging.getLogger(__name__)

_ORPHAN_SECONDS = 5  # how long an engine whose worker has gone may take to stop
# By default an OpenMP thread spins for milliseconds while it waits for its team. When another
# process takes a core, two of them share one, and a step on a CPU takes ten times as long.
_OPENMP_SPINS = "2000"


class _EngineHost:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._write_lock = threading.Lock()
        self._engine: Engine | None = None
        self._commands_begun = self._commands_ended = 0

    def serve(self) -> NoReturn:
        messages = self._messages()
        spec = next(messages, None)
        if not isinstance(spec, EngineSpec):
            _exit(1)
        start_thread("commands", lambda: self._forward(messages), self._fail)
        gc.disable()  # otherwise collections take a third of the time of an engine's imports
        _exit(0 if host_engine(spec, self._report, self._set_engine, _resume_collecting) else 1)

    def _set_engine(self, engine: Engine) -> None:
        self._engine = engine

    def _messages(self) -> Iterator[Message]:
        decoder = StreamDecoder()
        with contextlib.suppress(ConnectionError):
            while data := self._connection.recv(2**16):
                yield from decoder.feed(data)

    def _report(self, report: Report) -> None:
        if isinstance(report, Heartbeat) and self._commands_begun != self._commands_ended:
            report = replace(report, threads=report.threads | {"commands": self._commands_begun})
        data = encode_framed(report)
        with self._write_lock, contextlib.suppress(ConnectionError):
            self._connection.sendall(data)

    def _forward(self, messages: Iterator[Message]) -> None:
        for message in messages:
            if not isinstance(message, Command):
                raise TypeError(f"the worker sent a {type(message).__name__}")
            if self._engine is not None:
                self._commands_begun += 1
                self._engine.send(message)
                self._commands_ended += 1
        self._stop()

    def _fail(self, error: BaseException) -> NoReturn:
        try:
            logger.error("The engine failed", exc_info=error)
            self._report(EngineFailed(f"{type(error).__name__}: {error}"))
        finally:
            self._stop()

    def _stop(self) -> NoReturn:
        try:
            if self._engine is not None:
                self._engine.send(Shutdown())
                time.sleep(_ORPHAN_SECONDS)
        finally:
            _exit(1)


def _resume_collecting() -> None:
    gc.freeze()
    gc.enable()


def _exit(status: int) -> NoReturn:
    """Skip interpreter teardown, where native threads of an engine can hang or crash."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def main() -> NoReturn:
    descriptor, log_level, as_json = map(int, sys.argv[1:])
    # A signal to the whole process group must leave the engine running while its worker drains.
    # Handlers, unlike SIG_IGN, are not inherited by the programs that an engine starts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    start_logging(log_level, bool(as_json))
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _OPENMP_SPINS)
    os.set_inheritable(descriptor, False)
    _EngineHost(socket.socket(fileno=descriptor)).serve()


if __name__ == "__main__":
    main()
