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
from baton.graph.control.nodes import Peer, read_peers
from baton.graph.plan.hardware import find_hardware
from baton.graph.plan.launch_plan import make_plan
from baton.graph.spec.loader import parse_graph
from baton.graph.ssh.messages import KILL, STOP, Line, Order, Ready, Report, Status
from baton.graph.supervisor.console import SUPERVISOR, Console
from baton.graph.supervisor.supervisor import run_graph
from baton.runtime.lifecycle import stop_on_failure
from baton.runtime.state import StateDir

_LOOK_SECONDS = 0.25
_ORDER_SECONDS = 60


def run_node() -> None:
    order = Order.decode(_read_line(_ORDER_SECONDS))
    on_failure = stop_on_failure("the link to the launcher")
    start_thread("orders", lambda: _obey(order.silence_seconds), on_failure)
    os.environ.update(order.variables)
    try:
        os.chdir(Path(order.workdir or order.launcher_dir).expanduser())
    except OSError as error:
        if order.workdir:
            raise BatonError(f"cannot enter {order.workdir}: {error.strerror}") from None
    graph = parse_graph(order.graph_text, Path(order.graph_path))
    plan = make_plan(graph, find_hardware(os.environ), os.environ, node=order.node)
    state_dir = StateDir.chosen(None) or StateDir.of_port(plan.frontend.port, order.node)
    relay = _Relay(state_dir)
    start_thread("status", relay.keep_reporting, on_failure)
    run_graph(plan, state_dir, console=relay)


class _Relay(Console):
    """Writes reports for the launcher in place of lines for a terminal."""

    def __init__(self, state_dir: StateDir) -> None:
        super().__init__([])
        self._state_dir = state_dir
        self._reported: Peer | None = None
        self._lock = threading.Lock()

    def show(self, text: str) -> None:
        self._send_status()
        self._keep(_to_json(Ready()))

    def keep_reporting(self) -> None:
        while True:
            self._send_status()
            time.sleep(_LOOK_SECONDS)

    def _format(self, text: str, name: str = SUPERVISOR) -> str:
        return _to_json(Line(name, text))

    def _send_status(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # the next look tries again
            listed = read_peers(self._state_dir)
            if listed and listed.cluster and listed.pid == os.getpid():
                own = next((peer for peer in listed.peers if peer.node == listed.own), None)
                if own and own != self._reported:
                    self._reported = own
                    self._keep(_to_json(Status(listed.cluster, own)))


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


def _obey(silence_seconds: float) -> None:
    is_stopping = False
    while line := _read_line(silence_seconds):
        if line == KILL:
            os._exit(0)  # the kernel kills the node's processes
        if line == STOP and not is_stopping:
            is_stopping = True
            os.kill(os.getpid(), signal.SIGTERM)
    if not is_stopping:
        os.kill(os.getpid(), signal.SIGTERM)
