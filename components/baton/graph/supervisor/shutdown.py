"""Stops a node's processes in order, in step with the other nodes that are stopping."""

import asyncio
import contextlib
import signal
from collections.abc import Collection, Sequence

from baton.errors import BatonError
from baton.graph.control.nodes import Peer, refreshed, tell_to_stop
from baton.graph.control.process_table import DOWN_SIGNAL
from baton.graph.supervisor.service_manager import Crew
from baton.runtime.lifecycle import STOP_SIGNALS, in_thread
from baton.runtime.state import StateDir

# A request that has begun needs those that come later in this list, and none before.
STOP_ORDER = (
    ("balancer", "gateway"),
    ("encode",),
    ("prefill",),
    ("decode", "aggregated"),
    ("frontend",),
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
        (self.second if self.first.is_set() else self.first).set()


async def drain(crew: Crew, state_dir: StateDir, others: Sequence[Peer], everywhere: bool) -> None:
    for service in crew.services.values():
        service.may_restart = False
    if everywhere:
        await tell_to_stop(state_dir, others)
    elif others:
        await asyncio.sleep(_SPREAD_SECONDS)
    earlier: set[str] = set()
    for roles in STOP_ORDER:
        if any(service.role in roles for service in crew.services.values()):
            others = await _until_stopped(earlier, state_dir, others)
        earlier.update(roles)  # so that a worker which has just changed its role is not missed
        await asyncio.gather(*(s.stop() for s in crew.services.values() if s.role in earlier))


async def _until_stopped(
    roles: Collection[str], state_dir: StateDir, peers: Sequence[Peer]
) -> Sequence[Peer]:
    """Return the nodes that still answer."""
    with contextlib.suppress(BatonError, OSError):  # such as a node with another token
        while True:
            peers = [peer for peer in await in_thread(refreshed, state_dir, peers) if peer.answers]
            members = (member for peer in peers if peer.is_stopping for member in peer.members)
            if not any(each.role in roles and each.group and each.pid for each in members):
                return peers
            await asyncio.sleep(_POLL_SECONDS)
    return []
