"""Refuses the newest connections when the frontend runs out of descriptors.

Dynamo's server accepts clients until none is left. The workers answer over connections of their
own, which it then cannot accept, so no request would ever end. It has no setting for a limit.
"""

import asyncio
import contextlib
import logging
import os
import socket
import stat
import struct
import time
from typing import NamedTuple, NoReturn

from baton.runtime.descriptors import RESERVED, raw_refusal, request_capacity

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.1
_LOG_SECONDS = 10
# Of Linux's `tcp_info`: tcpi_state, tcpi_last_data_recv and tcpi_data_segs_out.
_TCP_INFO = struct.Struct("B51xI100xI")
_ESTABLISHED = 1


class _Client(NamedTuple):
    waited_ms: int
    is_answered: bool


async def shed_connections(port: int, limit: int) -> NoReturn:
    logged_at, refused = -float(_LOG_SECONDS), 0
    # Made now, since there will be no descriptor for it later. Its family fits any address.
    with socket.socket(socket.AF_UNIX) as probe:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if _is_short(probe, limit):
                refused += _refuse_newest(probe, port, limit)
            if refused and time.monotonic() - logged_at >= _LOG_SECONDS:
                logger.warning(
                    "Refused %d connections, since only %d files may be open; raise `ulimit -Hn`",
                    *(refused, limit),
                )
                logged_at, refused = time.monotonic(), 0


def _is_short(probe: socket.socket, limit: int) -> bool:
    try:
        lowest_free = os.dup(probe.fileno())
    except OSError:
        return True
    os.close(lowest_free)
    return lowest_free >= limit - RESERVED // 2


def _refuse_newest(probe: socket.socket, port: int, limit: int) -> int:
    """Dynamo sees each one's client leave, so it cancels the request and closes the socket."""
    clients = {n: client for n in range(limit) if (client := _client_at(n, probe, port))}
    excess, refused = len(clients) - request_capacity(limit), 0
    for descriptor in sorted(clients, key=clients.__getitem__):
        if refused >= excess:
            break
        if (client := _client_at(descriptor, probe, port)) and not client.is_answered:
            with contextlib.suppress(OSError):
                probe.send(raw_refusal(limit), socket.MSG_DONTWAIT)
                probe.shutdown(socket.SHUT_RDWR)
            refused += 1
    os.dup2(2, probe.fileno(), inheritable=False)  # or it would keep the last socket open
    return refused


def _client_at(descriptor: int, probe: socket.socket, port: int) -> _Client | None:
    """Makes `probe` a copy of the socket, whose own number Dynamo may reuse at any moment."""
    with contextlib.suppress(OSError):
        if descriptor != probe.fileno() and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            os.dup2(descriptor, probe.fileno(), inheritable=False)
            info = probe.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            if len(info) == _TCP_INFO.size and probe.getsockname()[1] == port:
                state, waited_ms, segments_sent = _TCP_INFO.unpack(info)
                return _Client(waited_ms, segments_sent > 0) if state == _ESTABLISHED else None
    return None
