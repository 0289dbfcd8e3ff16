"""The processes that load what the command line must not: PyTorch, NIXL and Dynamo.

Those libraries print lines of their own, so a child's answer is a marked line of JSON.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import TypeVar

import msgspec

from baton.runtime.lifecycle import first_of
from baton.runtime.process import Process, running_module

T = TypeVar("T")

_ANSWER, _PROBLEM = "baton-doctor answer: ", "baton-doctor problem: "
_CHILD_SECONDS = 180  # a first import from a network file system is slow


class ChildError(Exception):
    """The child gave no answer, for this reason."""


class Child:
    process: Process

    def __init__(self) -> None:
        self.lines: list[str] = []  # what it has printed before its reply
        self._reply: asyncio.Future[str] = asyncio.Future()

    def read(self, line: str) -> None:
        if self._reply.done():
            return
        if line.startswith((_ANSWER, _PROBLEM)):
            self._reply.set_result(line)
        else:
            self.lines.append(line)

    async def receive(self, kind: type[T]) -> T:
        try:
            async with asyncio.timeout(_CHILD_SECONDS):
                await first_of(asyncio.shield(self._reply), self.process.cause())
        except TimeoutError:
            raise ChildError(f"no answer within {_CHILD_SECONDS} s") from None
        if not self._reply.done():
            detail = f": {self.lines[-1]}" if self.lines else ""
            raise ChildError(f"the process ended with status {await self.process.wait()}{detail}")
        reply = self._reply.result()
        if reply.startswith(_PROBLEM):
            raise ChildError(reply.removeprefix(_PROBLEM))
        return msgspec.json.decode(reply.removeprefix(_ANSWER), type=kind)


@contextlib.asynccontextmanager
async def started(
    name: str, argv: Sequence[str], environ: Mapping[str, str]
) -> AsyncIterator[Child]:
    child, module = Child(), f"baton.doctor.{name}"
    async with running_module(module, argv, environ, child.read, has_input=True) as process:
        child.process = process
        yield child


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
