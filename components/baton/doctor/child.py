"""The processes that load what the command line must not: PyTorch, NIXL and Dynamo.

Those libraries print lines of their own, so a child's answer is a marked line of JSON.
"""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import msgspec

T = TypeVar("T")

_ANSWER, _PROBLEM = "baton-doctor answer: ", "baton-doctor problem: "
_CHILD_SECONDS = 180  # a first import from a network file system is slow
_EXIT_SECONDS = 5


class ChildError(Exception):
    """The child gave no answer, for this reason."""


class Child:
    def __init__(self, process: subprocess.Popen[str], expired: threading.Event) -> None:
        self._process = process
        self._expired = expired
        self.lines: list[str] = []  # all else that it has printed

    def send(self, message: object) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `receive` says why it ended
            print(msgspec.json.encode(message).decode(), file=self._process.stdin, flush=True)

    def receive(self, kind: type[T]) -> T:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            if line.startswith(_ANSWER):
                return msgspec.json.decode(line.removeprefix(_ANSWER), type=kind)
            if line.startswith(_PROBLEM):
                raise ChildError(line.removeprefix(_PROBLEM).strip())
            if line.strip():
                self.lines.append(line.rstrip())
        if self._expired.is_set():
            raise ChildError(f"no answer within {_CHILD_SECONDS} s")
        last_words = f": {self.lines[-1]}" if self.lines else ""
        raise ChildError(f"the process ended with status {self._process.wait()}{last_words}")


@contextlib.contextmanager
def started(module: str, argv: Sequence[str], environ: Mapping[str, str]) -> Iterator[Child]:
    """The child must end when its input closes, which also covers this process being killed."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", f"baton.doctor.{module}", *argv],
        env=environ,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        process.kill()

    timer = threading.Timer(_CHILD_SECONDS, expire)
    timer.start()
    try:
        yield Child(process, expired)
    finally:
        timer.cancel()
        try:
            process.communicate(timeout=_EXIT_SECONDS)
        except (subprocess.TimeoutExpired, BrokenPipeError):
            process.kill()
            process.wait()


def answer(message: object) -> None:
    print(f"\n{_ANSWER}{msgspec.json.encode(message).decode()}", flush=True)


def run_as_child(work: Callable[[], None]) -> None:
    try:
        work()
    except Exception as error:  # a broken installation fails in many ways
        print(f"\n{_PROBLEM}{describe_error(error)}", flush=True)
    os._exit(0)  # unloading these libraries takes seconds, and can hang with a transfer open


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
