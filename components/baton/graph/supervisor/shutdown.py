"""Stops a node's processes in order, in step with the other nodes that are stopping."""

import asyncio
import contextlib
import signal
from collections.abc import Collection, Sequence

from baton.errors import BatonError
from baton.gateways.settings import OPEN_ROLE
from baton.graph.control.nodes import NodeStatus, fetch_statuses, tell_to_stop
from baton.graph.control.process_table import DOWN_SIGNAL
from baton.graph.supervisor.service_manager import ServiceManager
from baton.runtime.lifecycle import STOP_SIGNALS, in_thread
from baton.runtime.state import StateDir

# Each role stops before the roles that its open requests still need.
STOP_ORDER = (
    ("balancer", "gateway"),
    ("encode",),
    ("prefill",),
    ("decode", "aggregated"),
    ("frontend", OPEN_ROLE),  # so that its port stays open for as long as a worker drains
    ("etcd", "nats"),
)

_POLL_SECONDS = 0.1
_SPREAD_SECONDS = 0.3  # between the signals that a scheduler sends to all nodes at once


class StopSignals:
    """The first asks for a drain, and the second for an end at once."""

    def __init__(self) -> None:
        self.first, self.second, self.down = asyncio.Event(), asyncio.Event(), asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(DOWN_SIGNAL, self.down.set)
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, self._count)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            loop.add_signal_handler(signal.SIGHUP, self._count)

    def _count(self) -> None:
        if self.first.is_set():
            self.second.set()
        self.first.set()


async def drain(
    manager: ServiceManager, state_dir: StateDir, others: Sequence[NodeStatus], all_nodes: bool
) -> None:
    services = manager.services.values()
    for service in services:
        service.may_restart = False
    if all_nodes:
        await tell_to_stop(state_dir, others)
    elif others:
        await asyncio.sleep(_SPREAD_SECONDS)
    earlier: set[str] = set()
    for roles in STOP_ORDER:
        if any(service.role in roles for service in services):
            others = await _until_stopped(earlier, state_dir, others)
        earlier.update(roles)  # so that a worker which has just changed its role is not missed
        await asyncio.gather(*(service.stop() for service in services if service.role in earlier))


async def _until_stopped(
    roles: Collection[str], state_dir: StateDir, nodes: Sequence[NodeStatus]
) -> Sequence[NodeStatus]:
    """Return the nodes that still answer."""
    with contextlib.suppress(BatonError, OSError):  # such as a node with another token
        while True:
            statuses = await in_thread(fetch_statuses, state_dir, nodes)
            nodes = [node for node in statuses if node.is_reachable]
            members = (member for node in nodes if node.is_stopping for member in node.members)
            if not any(member.role in roles and member.group and member.pid for member in members):
                return nodes
            await asyncio.sleep(_POLL_SECONDS)
    return []
