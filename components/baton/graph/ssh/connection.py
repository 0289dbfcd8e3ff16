"""The launcher's end of one node: its ssh process, and what goes in and comes out."""

import contextlib
import json
import math
import queue
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from baton.contract.background import start_thread
from baton.errors import BatonError
from baton.graph.logs.entries import SUPERVISOR
from baton.graph.spec.graph import Node
from baton.graph.ssh.messages import Line, Report
from baton.graph.ssh.node_start import NodeStart
from baton.runtime.binding import is_this_machine
from baton.runtime.lifecycle import ERROR_PREFIX

_BEATS = 5  # within the time that silence is allowed
_SSH_FAILED = 255
_LAST_OUTPUT_SECONDS = 1


def command_for(node: Node, silence_seconds: float) -> list[str]:
    python, arguments = node.python or sys.executable, ["-P", "-m", "baton.graph.ssh"]
    if node.ssh is None and not node.ssh_options and is_this_machine(node.address):
        return [str(Path(python).expanduser()), *arguments]
    home = "~/" if python.startswith("~/") else ""  # for the node's shell to expand
    interval = math.ceil(silence_seconds / _BEATS)
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": math.ceil(silence_seconds),
        "ServerAliveInterval": interval,
        "ServerAliveCountMax": math.ceil(silence_seconds / interval),
    }
    return [
        *("ssh", "-T", *node.ssh_options),  # of two values for one option, ssh takes the first
        *(f"-o{name}={value}" for name, value in options.items()),
        *("--", node.ssh or node.address),
        f"exec {home}{shlex.join([python.removeprefix(home), *arguments])}",
    ]


class Connection:
    def __init__(self, start: NodeStart, on_report: Callable[[Report], None]) -> None:
        node, request = start.node, start.request
        self.name = node.name
        self._on_report = on_report
        self._last_error = ""
        self._failure: str | None = None
        self._input: queue.Queue[bytes] = queue.Queue()
        command = command_for(node, request.silence_seconds)
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=start.environ,
                start_new_session=True,  # Ctrl-C is for the launcher, which stops them in order
            )
        except OSError as error:
            raise BatonError(f"{node.name}: cannot run {command[0]}: {error.strerror}") from None
        # Threads, so that neither a busy launcher nor a stalled link holds up the other.
        self.send(request.encode())
        start_thread("ssh-input", lambda: self._write(request.silence_seconds / _BEATS), self._fail)
        self._readers = [
            start_thread("ssh-reports", self._read_reports, self._fail),
            start_thread("ssh-errors", self._read_errors, self._fail),
        ]

    def send(self, data: bytes) -> None:
        self._input.put(data)

    def wait(self) -> str | None:
        """Block until the node has ended. Return why, unless it was stopped in order."""
        status = self._process.wait()
        for reader in self._readers:
            reader.join(_LAST_OUTPUT_SECONDS)
        if self._failure:
            return self._failure
        if status == 0:
            return None
        detail = self._last_error or f"exit status {status}"
        if status == _SSH_FAILED or status < 0:
            return f"no connection to the node {self.name}: {detail}"
        if status == 127 or "'baton" in detail:
            detail += f"; set nodes.{self.name}.python to an interpreter that has Baton"
        return f"the node {self.name} failed: {detail}"

    def kill(self) -> None:
        self._process.kill()

    def _fail(self, error: BaseException) -> None:
        self._failure = f"the link to the node {self.name} failed: {type(error).__name__}: {error}"
        self.kill()

    def _write(self, beat_seconds: float) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:  # `wait` says why
            while self._process.returncode is None:
                try:
                    pipe.write(self._input.get(timeout=beat_seconds))
                except queue.Empty:
                    pipe.write(b"\n")
                pipe.flush()

    def _read_reports(self) -> None:
        for line in self._process.stdout or ():
            try:
                self._on_report(msgspec.convert(json.loads(line), Report))
            except (ValueError, msgspec.ValidationError):  # such as a greeting of the node's shell
                self._on_report(Line(SUPERVISOR, line.decode(errors="replace").rstrip()))

    def _read_errors(self) -> None:
        for line in self._process.stderr or ():
            if text := line.decode(errors="replace").rstrip():
                self._last_error = text.removeprefix(ERROR_PREFIX)
                self._on_report(Line(SUPERVISOR, text))
