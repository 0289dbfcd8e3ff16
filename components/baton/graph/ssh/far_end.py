"""A node that a launcher started. It stops when the launcher says so, goes away or falls silent."""

import json
import os
import queue
import select
import signal
import sys
import threading
import time
from pathlib import Path

import msgspec

from baton.errors import BatonError
from baton.graph.console import SUPERVISOR, Console
from baton.graph.hardware import find_hardware
from baton.graph.peers import Peer, read_peers
from baton.graph.plan import make_plan
from baton.graph.schema import parse_graph
from baton.graph.ssh.messages import KILL, STOP, Line, Order, Ready, Report, Status
from baton.graph.supervisor import run_graph
from baton.runtime.state import StateDir

_LOOK_SECONDS = 0.25
_LAST_OUTPUT_SECONDS = 2
_MAX_WAITING_LINES = 100_000


def run_node() -> None:
    order = Order.decode(_read_line())
    threading.Thread(target=_obey, args=(order.silence_seconds,), daemon=True).start()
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
    try:
        run_graph(plan, state_dir, console=relay)
    finally:
        relay.close()


class _Relay(Console):
    """Writes from a thread of its own, so that a silent link cannot block the supervisor."""

    def __init__(self, state_dir: StateDir) -> None:
        super().__init__([])
        self._state_dir = state_dir
        self._outbox: queue.SimpleQueue[Report | None] = queue.SimpleQueue()
        self._reported: Peer | None = None
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)
        self._writer.start()

    def log(self, text: str, name: str = SUPERVISOR) -> None:
        if self._outbox.qsize() < _MAX_WAITING_LINES:
            self._outbox.put(Line(name, text))

    def show(self, text: str) -> None:
        self._outbox.put(Ready())

    def close(self) -> None:
        self._outbox.put(None)
        self._writer.join(_LAST_OUTPUT_SECONDS)

    def _keep_writing(self) -> None:
        due = 0.0
        while True:
            try:
                report = self._outbox.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                self._send_status()
                continue
            if report is None:
                return
            if isinstance(report, Ready) or time.monotonic() > due:
                due = time.monotonic() + _LOOK_SECONDS
                self._send_status()
            self._send(report)

    def _send_status(self) -> None:
        listed = read_peers(self._state_dir)
        if listed and listed.cluster and listed.pid == os.getpid():
            own = next((peer for peer in listed.peers if peer.node == listed.own), None)
            if own and own != self._reported:
                self._reported = own
                self._send(Status(listed.cluster, own))

    def _send(self, report: Report) -> None:
        self._write(json.dumps(msgspec.to_builtins(report)))


def _read_line() -> bytes:
    """Unbuffered, so that `select` sees all that is still to be read."""
    line = bytearray()
    while not line.endswith(b"\n") and (byte := os.read(sys.stdin.fileno(), 1)):
        line += byte
    return bytes(line)


def _obey(silence_seconds: float) -> None:
    is_stopping = False
    while select.select([sys.stdin], [], [], silence_seconds)[0] and (line := _read_line()):
        if line == KILL:
            os._exit(0)  # the kernel kills the node's processes
        if line == STOP and not is_stopping:
            is_stopping = True
            os.kill(os.getpid(), signal.SIGTERM)
    if not is_stopping:
        os.kill(os.getpid(), signal.SIGTERM)
