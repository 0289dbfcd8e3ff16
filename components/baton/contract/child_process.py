"""A client whose engine runs in a child process, so that the two share no interpreter lock."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys

from baton.contract.background import Tasks
from baton.contract.client import EngineClient
from baton.contract.codec import CodecError, StreamDecoder, encode_framed
from baton.contract.log_format import logs_json
from baton.contract.messages import Command, EngineSpec

_EXIT_SECONDS = 30
_KILL_SECONDS = 5
_READ_BYTES = 2**20


class ChildProcessClient(EngineClient):
    _process: subprocess.Popen[bytes] | None = None
    _writer: asyncio.StreamWriter | None = None

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    async def _launch(self, spec: EngineSpec) -> None:
        first_message = encode_framed(spec)
        ours, theirs = socket.socketpair()
        log_level = logging.getLogger("baton").getEffectiveLevel()
        command = [sys.executable, "-P", "-m", "baton.contract.child_main"]
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(log_level), str(int(logs_json()))],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # The child must find the factory wherever this process would.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        reader, self._writer = await asyncio.open_unix_connection(sock=ours, limit=_READ_BYTES)
        self._writer.write(first_message)
        self._tasks = Tasks(self._fail)
        self._tasks.spawn(self._read(reader, self._process))

    async def _read(self, reader: asyncio.StreamReader, process: subprocess.Popen[bytes]) -> None:
        decoder = StreamDecoder()
        try:
            with contextlib.suppress(ConnectionError):
                while data := await reader.read(_READ_BYTES):
                    for message in decoder.feed(data):
                        self._receive(message)
        except CodecError as error:
            self._end(f"the engine broke the protocol: {error}")
            process.kill()
        status = await _wait_or_kill(process)
        self._end(f"the engine process {describe_end(status)}")

    def _send(self, command: Command) -> None:
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(encode_framed(command))

    async def _join(self) -> None:
        if self._writer is not None:
            self._writer.close()  # the child exits when its socket closes, even while it loads
        if self._process is not None:
            await _wait_or_kill(self._process)


async def _wait_or_kill(process: subprocess.Popen[bytes]) -> int | None:
    """Its status, or None if even SIGKILL does not end it, as when it waits for a hung driver."""
    if (status := await _wait(process, _EXIT_SECONDS)) is not None:
        return status
    process.kill()
    return await _wait(process, _KILL_SECONDS)


async def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    # Polled, since a wait on another thread would hold up this process's own exit.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while process.poll() is None:
                await asyncio.sleep(0.005)
    return process.returncode


def describe_end(status: int | None) -> str:
    if status is None:
        return "does not end"
    if status >= 0:
        return f"ended with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"ended with signal {names.get(-status, -status)}"
