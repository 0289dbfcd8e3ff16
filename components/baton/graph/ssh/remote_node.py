"""A node that a launcher started. It stops when the launcher says so, goes away or falls silent."""

import contextlib
import json
import os
import select
import signal
import sys
import threading
import time
from pathlib import Path

import msgspec

from baton.contract.background import start_thread
from baton.errors import BatonError
from baton.graph.control.nodes import NodeStatus, read_known_nodes
from baton.graph.logs.entries import SUPERVISOR
from baton.graph.plan.hardware import find_hardware
from baton.graph.plan.launch_plan import make_plan
from baton.graph.ssh.messages import KILL, STOP, Line, Ready, Report, StartRequest, Status
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.supervisor import run_graph
from baton.runtime.lifecycle import stop_on_failure
from baton.runtime.state import StateDir

_POLL_SECONDS = 0.25
_REQUEST_SECONDS = 60


def run_node() -> None:
    request = StartRequest.decode(_read_line(_REQUEST_SECONDS))
    on_failure = stop_on_failure("the link to the launcher")
    start_thread("commands", lambda: _follow_commands(request.silence_seconds), on_failure)
    os.environ.update(request.variables)
    try:
        os.chdir(Path(request.workdir or request.launcher_dir).expanduser())
    except OSError as error:
        if request.workdir:
            raise BatonError(f"cannot enter {request.workdir}: {error.strerror}") from None
    graph = request.graph(os.environ)
    plan = make_plan(graph, find_hardware(os.environ), os.environ, node=request.node)
    state_dir = StateDir.chosen(None) or StateDir.of_port(plan.frontend.port, request.node)
    console = _ReportingConsole(state_dir)
    start_thread("status", console.keep_reporting, on_failure)
    run_graph(plan, state_dir, console=console)


class _ReportingConsole(Console):
    """Writes reports for the launcher in place of lines for a terminal."""

    def __init__(self, state_dir: StateDir) -> None:
        super().__init__([])
        self._state_dir = state_dir
        self._reported: NodeStatus | None = None
        self._lock = threading.Lock()

    def show(self, text: str) -> None:
        self._send_status()
        self._write_undroppable(_to_json(Ready()))

    def keep_reporting(self) -> None:
        while True:
            self._send_status()
            time.sleep(_POLL_SECONDS)

    def _format(self, text: str, name: str = SUPERVISOR) -> str:
        return _to_json(Line(name, text))

    def _send_status(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # the next poll tries again
            known = read_known_nodes(self._state_dir)
            if known and known.cluster and known.pid == os.getpid():
                own = next((node for node in known.nodes if node.name == known.own), None)
                if own and own != self._reported:
                    self._reported = own
                    self._write_undroppable(_to_json(Status(known.cluster, own)))


def _to_json(report: Report) -> str:
    return json.dumps(msgspec.to_builtins(report))


def _read_line(silence_seconds: float) -> bytes:
    """Empty if the input ends or falls silent. Unbuffered, so that `select` sees what is left."""
    line = bytearray()
    while not line.endswith(b"\n"):
        has_input = select.select([sys.stdin], [], [], silence_seconds)[0]
        if not (has_input and (byte := os.read(sys.stdin.fileno(), 1))):
            return b""
        line += byte
    return bytes(line)


def _follow_commands(silence_seconds: float) -> None:
    is_stopping = False
    while line := _read_line(silence_seconds):
        if line == KILL:
            os._exit(0)  # the kernel kills the node's processes
        if line == STOP and not is_stopping:
            is_stopping = True
            os.kill(os.getpid(), signal.SIGTERM)
    if not is_stopping:
        os.kill(os.getpid(), signal.SIGTERM)
