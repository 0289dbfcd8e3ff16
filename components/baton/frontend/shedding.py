"""Closes idle connections, and then refuses the newest, when the frontend runs out of descriptors.

Dynamo's server accepts clients until it has no descriptor left. The workers answer over connections
of their own, which it then cannot accept, so no request would end. It has no setting for a limit.

Only the kernel's record of a connection tells what it is doing. Dynamo sends keep-alives on a
stream that has no token, so a connection that is silent for longer than their interval is idle.
"""

import asyncio
import contextlib
import logging
import math
import os
import socket
import stat
import struct
import time
from typing import NamedTuple, NoReturn

from baton.runtime.descriptors import RESERVED, raw_refusal, request_capacity

logger = logging.getLogger(__name__)

KEEP_ALIVE_VARIABLE = "DYN_HTTP_SSE_KEEP_ALIVE_INTERVAL_MS"

_POLL_SECONDS = 0.1
_LOG_SECONDS = 10
_LATE_SECONDS = 2  # by which a busy frontend may be late with a keep-alive
# Of Linux's `tcp_info`: tcpi_state, tcpi_unacked, tcpi_last_data_sent, tcpi_last_data_recv,
# tcpi_notsent_bytes and tcpi_data_segs_out.
_TCP_INFO = struct.Struct("B23xI16xI4xI88xI8xI")
_ESTABLISHED = 1
_IDLE, _MAYBE_IDLE, _AWAITS_REPLY = range(3)  # in the order in which they are closed


class _Client(NamedTuple):
    sent_ms_ago: float  # infinite if it never got a byte, and 0 while a reply is on its way
    received_ms_ago: int

    def rank(self, idle_ms: float) -> tuple[int, float] | None:
        """The lowest is closed first: the longest idle, and then the newest requests.

        None if a reply may be under way.
        """
        if self.received_ms_ago < self.sent_ms_ago:
            return _AWAITS_REPLY, self.received_ms_ago
        if self.sent_ms_ago <= idle_ms:
            return None
        # The kernel's clock is coarse. With equal times, a request may have followed the reply.
        kind = _MAYBE_IDLE if self.received_ms_ago == self.sent_ms_ago else _IDLE
        return kind, -self.sent_ms_ago


async def shed_connections(port: int, limit: int) -> NoReturn:
    logged_at, closed = -float(_LOG_SECONDS), 0
    idle_ms, woke_at = _idle_ms(), -math.inf
    # Made now, since there will be no descriptor for it later. Its family fits any address.
    with socket.socket(socket.AF_UNIX) as probe:
        while True:
            before = time.monotonic()
            await asyncio.sleep(_POLL_SECONDS)
            if (now := time.monotonic()) - before > _LATE_SECONDS:
                woke_at = now  # after a pause of this process, every stream looks idle
            if _is_short_of_descriptors(probe, limit):
                is_settled = now - woke_at > _LATE_SECONDS
                closed += _shed(probe, port, limit, idle_ms if is_settled else math.inf)
            if closed and now - logged_at >= _LOG_SECONDS:
                logger.warning(
                    "Closed %d connections, since only %d files may be open; raise `ulimit -Hn`",
                    closed,
                    limit,
                )
                logged_at, closed = now, 0


def _idle_ms() -> float:
    """The silence after which a connection is idle. It is infinite if keep-alives are off."""
    interval = os.environ.get(KEEP_ALIVE_VARIABLE, "")
    has_keep_alives = interval.isdecimal() and int(interval) > 0
    return int(interval) + 1000 * _LATE_SECONDS if has_keep_alives else math.inf


def _is_short_of_descriptors(probe: socket.socket, limit: int) -> bool:
    try:
        lowest_free = os.dup(probe.fileno())
    except OSError:
        return True
    os.close(lowest_free)
    return lowest_free >= limit - RESERVED // 2


def _shed(probe: socket.socket, port: int, limit: int, idle_ms: float) -> int:
    """Shut down the excess connections. Dynamo then cancels their requests and closes them."""
    num_clients, ranks = 0, {}
    for descriptor in range(limit):
        if client := _client_at(descriptor, probe, port):
            num_clients += 1
            if rank := client.rank(idle_ms):
                ranks[descriptor] = rank
    excess, closed = num_clients - request_capacity(limit), 0
    for descriptor in sorted(ranks, key=ranks.__getitem__):
        if closed >= excess:
            break
        if (client := _client_at(descriptor, probe, port)) and client.rank(idle_ms):
            with contextlib.suppress(OSError):  # an idle one too may be about to send a request
                probe.send(raw_refusal(limit), socket.MSG_DONTWAIT)
                probe.shutdown(socket.SHUT_RDWR)
            closed += 1
    os.dup2(2, probe.fileno(), inheritable=False)  # or it would keep the last socket open
    return closed


def _client_at(descriptor: int, probe: socket.socket, port: int) -> _Client | None:
    """Makes `probe` a copy of the socket, whose own number Dynamo may reuse at any moment."""
    with contextlib.suppress(OSError):
        if descriptor != probe.fileno() and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            os.dup2(descriptor, probe.fileno(), inheritable=False)
            info = probe.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            if len(info) == _TCP_INFO.size and probe.getsockname()[1] == port:
                state, unacked, sent_ms, received_ms, unsent, segments = _TCP_INFO.unpack(info)
                if state == _ESTABLISHED:
                    sent_ms = 0 if unacked or unsent else sent_ms
                    return _Client(sent_ms if segments else math.inf, received_ms)
    return None
