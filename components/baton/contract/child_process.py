"""A client whose engine runs in a child process, so that the two share no interpreter lock."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys

from baton.contract.client import EngineClient
from baton.contract.codec import CodecError, StreamDecoder, encode_framed
from baton.contract.log_format import logs_json
from baton.contract.messages import Command, EngineSpec

_EXIT_SECONDS = 30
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
        self._reading = asyncio.create_task(self._read(reader, self._process))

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
        how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
        self._end(f"the engine process ended with {how}")

    def _send(self, command: Command) -> None:
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(encode_framed(command))

    async def _join(self) -> None:
        if self._writer is not None:
            self._writer.close()  # the child exits when its socket closes, even while it loads
        if self._process is not None:
            await _wait_or_kill(self._process)


async def _wait_or_kill(process: subprocess.Popen[bytes]) -> int:
    try:
        return await asyncio.to_thread(process.wait, _EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        return await asyncio.to_thread(process.wait)
