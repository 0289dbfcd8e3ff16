"""Starts child processes and passes on their output. None can outlive its parent."""

import asyncio
import codecs
import contextlib
import errno
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Self

from baton.errors import BatonError
from baton.runtime import die_with_parent
from baton.runtime.dynamo_log import DynamoLogEditor
from baton.runtime.lifecycle import ERROR_PREFIX
from baton.runtime.logs import is_verbose
from baton.settings.schema.values import TRUE_WORDS

Log = Callable[[str], None]

_LAST_OUTPUT_SECONDS = 1
_STOP_SECONDS = 15
_PROGRESS_SECONDS = 2
_MAX_LINE = 2**16
_PROGRESS_BAR = re.compile(r"\d%\|")
# A line of the log, in text or JSON. It may quote a client, whose words can look like a bar.
_LOG_LINE = re.compile(r'\d\d:\d\d:\d\d [A-Z]|\{"time":')
_CURSOR_UP = "\x1b[A"


class Process:
    _process: asyncio.subprocess.Process

    def __init__(self, log: Log, editor: DynamoLogEditor | None) -> None:
        self._log = log
        self._editor = editor
        self._lines = LineSplitter()
        self._last_line = self._error = ""
        self._output_ended = asyncio.Event()

    @classmethod
    async def start(
        cls, command: Sequence[str], environ: Mapping[str, str], log: Log, has_input: bool = False
    ) -> Self:
        if not shutil.which(command[0], os.F_OK, environ.get("PATH", os.defpath)):
            raise BatonError(f"cannot run {command[0]}: {os.strerror(errno.ENOENT)}")
        self = cls(log, _editor_for(command, environ))
        # With asyncio's own pipe, `wait` would also wait for the process's children.
        ours, theirs = os.pipe()
        try:
            self._process = await asyncio.create_subprocess_exec(
                *die_with_parent.launcher(),
                *command,
                stdin=subprocess.PIPE if has_input else subprocess.DEVNULL,
                stdout=theirs,
                stderr=theirs,
                env=environ,
                start_new_session=True,  # Ctrl-C is for the supervisor, which stops them in order
            )
        except OSError as error:
            os.close(ours)
            raise BatonError(f"cannot run {command[0]}: {error.strerror}") from None
        finally:
            os.close(theirs)
        asyncio.get_running_loop().add_reader(ours, self._read, ours)
        return self

    @property
    def pid(self) -> int:
        return self._process.pid

    def write(self, data: bytes) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(data)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    async def wait(self) -> int:
        """Wait for the process to end, then end whatever it started."""
        status = await self._process.wait()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        return status

    async def cause(self) -> str:
        """How the process ended, with the error that it printed."""
        status = await self._process.wait()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._output_ended.wait(), _LAST_OUTPUT_SECONDS)
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        detail = (self._error or self._last_line) if status else ""
        return f"exited with status {status}" + (f": {detail}" if detail else "")

    def send_signal(self, number: signal.Signals) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _read(self, descriptor: int) -> None:
        data = os.read(descriptor, 2**16)
        for written in self._lines.feed(data):
            if (line := self._editor.edit(written) if self._editor else written) is None:
                continue
            self._log(line)
            self._last_line = line
            if line.startswith(ERROR_PREFIX):
                self._error = line.removeprefix(ERROR_PREFIX)
        if not data:
            asyncio.get_running_loop().remove_reader(descriptor)
            os.close(descriptor)
            self._output_ended.set()


def _editor_for(command: Sequence[str], environ: Mapping[str, str]) -> DynamoLogEditor | None:
    if is_verbose(environ):
        return None
    flags = {name: value for name, _, value in (word.partition("=") for word in command)}
    as_json = flags.get("--log-json", environ.get("DYN_LOGGING_JSONL") or "false") or "true"
    return DynamoLogEditor(as_json.strip().lower() in TRUE_WORDS, "--inner-port" in flags)


class LineSplitter:
    """Cuts a process's output into lines. A progress bar becomes a line now and then."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rest = self._progress = ""
        self._progress_at = -math.inf

    def feed(self, data: bytes) -> list[str]:
        """Empty `data` is the end of the output."""
        text = self._rest + self._decoder.decode(data, final=not data)
        *lines, self._rest = re.split(r"[\r\n]", text.replace(_CURSOR_UP, ""))
        if not data or len(self._rest) > _MAX_LINE:
            lines.append(self._rest)
            self._rest = ""
        return [line.rstrip() for line in lines if line.strip() and self._is_due(line)]

    def _is_due(self, line: str) -> bool:
        if _LOG_LINE.match(line) or not _PROGRESS_BAR.search(line):
            return True
        is_first_complete = "100%|" in line and "100%|" not in self._progress
        if not is_first_complete and time.monotonic() - self._progress_at < _PROGRESS_SECONDS:
            return False
        self._progress, self._progress_at = line, time.monotonic()
        return True


def python_command(module: str) -> tuple[str, ...]:
    # -P keeps a `worker.py` in the current directory from being run in our place.
    return sys.executable, "-P", "-m", module


@contextlib.asynccontextmanager
async def running_module(
    module: str, argv: Sequence[str], environ: Mapping[str, str], log: Log, has_input: bool = False
) -> AsyncIterator[Process]:
    """Runs `python -m module` for the length of a block."""
    process = await Process.start((*python_command(module), *argv), environ, log, has_input)
    try:
        yield process
    finally:
        process.terminate()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _STOP_SECONDS)
        finally:
            process.kill()
            await process.wait()


class ModuleError(BatonError):
    """Its message is the last line that a module wrote to stderr, or else its status."""


def module_output(
    module: str, argv: Sequence[str] = (), environ: Mapping[str, str] | None = None, stdin: str = ""
) -> str:
    """Runs `python -m module` to its end, and returns what it printed."""
    child = subprocess.run(
        (*python_command(module), *argv),
        env=environ,
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if child.returncode:
        raise ModuleError(child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}")
    return child.stdout


def output_lines(
    command: Sequence[str], seconds: float, environ: Mapping[str, str] | None = None
) -> list[str]:
    """What a short command prints. Nothing if it is missing, fails or takes longer."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        null = subprocess.DEVNULL
        output = subprocess.check_output(
            command, stdin=null, stderr=null, env=environ, timeout=seconds
        )
        return output.decode(errors="replace").splitlines()
    return []
