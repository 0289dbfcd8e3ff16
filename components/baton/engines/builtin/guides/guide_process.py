"""Processes that follow guides for the engine.

A guide within the size limits can take llguidance minutes and gigabytes, in calls that cannot be
interrupted and that partly hold the interpreter lock. A process can be limited and killed.
"""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from baton.contract import Guide

MAX_GUIDE_BYTES = 2**30
MAX_GUIDE_SECONDS = 120  # for one token of a request's choices, and before the first to compile
OVERDUE_SECONDS = 1
START_SECONDS = 60  # for a fork by a server that may still be reading the tokenizer


class NoProcessError(Exception):
    """The system, or the server, gives no further process."""


class MaskRequest(NamedTuple):
    guide: Guide | None  # None goes on with the last one
    new_tokens: dict[int, list[int]]  # by choice, since its last mask
    drafts: dict[int, list[int]]  # by choice


class MaskReply(NamedTuple):
    # For each choice, the next token's mask and then some along its draft. A mask has a bit for
    # each token, as `numpy.packbits` writes them.
    masks: list[list[bytes]]
    problem: str | None
    reusable: bool  # False once the process has grown or lost its priority, which it may not undo


class GuideProcess:
    """A call raises `TimeoutError` at the time limit, or `ConnectionError` if the process ends."""

    def __init__(self, channel: socket.socket) -> None:
        self._connection = Connection(channel.detach())
        self._process: psutil.Process | None = None
        self.reusable = False

    def await_start(self) -> None:
        if not self._connection.poll(START_SECONDS):
            raise TimeoutError(f"the guide server did not answer within {START_SECONDS} s")
        self._process = psutil.Process(self._receive())

    def ask(self, request: MaskRequest, on_overdue: Callable[[], None]) -> MaskReply:
        self.reusable = False
        self._connection.send(request)
        if not self._connection.poll(OVERDUE_SECONDS):
            on_overdue()
        reply: MaskReply = self._receive()
        self.reusable = reply.reusable
        return reply

    def kill(self) -> None:
        """Safe from any thread. A call that waits for the process then ends."""
        if self._process is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.kill()

    def close(self) -> None:
        self.kill()
        self._connection.close()

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except BlockingIOError:
            raise TimeoutError from None
        except (EOFError, OSError) as error:
            raise ConnectionError("the guide's process ended") from error


class GuideProcesses:
    """Starts processes through `guide_server`, and keeps those that can be used again."""

    def __init__(self, model: Path, tokenizer: Path, vocab_size: int, capacity: int) -> None:
        self.capacity = capacity  # how many the engine may use at a time
        self._arguments = [str(model), str(tokenizer), str(vocab_size), str(MAX_GUIDE_BYTES)]
        self._lock = threading.Lock()
        self._idle: list[GuideProcess] = []
        self._closed = False
        self._start_server()

    def take(self, fresh: bool) -> GuideProcess:
        with self._lock:
            if self._idle and not fresh:
                return self._idle.pop()
        # The first try may be the one to find that the server has died or stalled.
        with contextlib.suppress(OSError, psutil.Error):
            return self._fork()
        try:
            return self._fork()
        except (OSError, psutil.Error) as error:
            raise NoProcessError(str(error)) from error

    def give_back(self, process: GuideProcess) -> None:
        with self._lock:
            if process.reusable and not self._closed and len(self._idle) < self.capacity:
                self._idle.append(process)
            else:
                process.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._server.returncode is None:
                os.killpg(self._server.pid, signal.SIGKILL)
                self._server.wait()
            self._control.close()
            while self._idle:
                self._idle.pop().close()

    def _fork(self) -> GuideProcess:
        with self._lock:
            if self._closed:
                raise ConnectionError("the engine has stopped")
            if self._server.poll() is not None:
                self._control.close()
                self._start_server()
            server = self._server
            ours, theirs = socket.socketpair()
            with ours, theirs:
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
                _set_deadlines(ours)
                process = GuideProcess(ours)
        try:
            process.await_start()
        except BaseException as error:
            process.close()
            if isinstance(error, TimeoutError):
                server.kill()  # alone: the processes that it has forked go on
                server.wait(START_SECONDS)
            raise
        return process

    def _start_server(self) -> None:
        self._control, theirs = socket.socketpair()
        _set_deadlines(self._control)
        module = "baton.engines.builtin.guides.guide_server"
        single_threaded = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), *self._arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | single_threaded | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # not a session: Linux weighs niceness only within one
            )


def _set_deadlines(channel: socket.socket) -> None:
    """Set them in the kernel, since a `Connection` bypasses the socket's own timeout."""
    timeval = struct.pack("ll", MAX_GUIDE_SECONDS, 0)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        channel.setsockopt(socket.SOL_SOCKET, option, timeval)
