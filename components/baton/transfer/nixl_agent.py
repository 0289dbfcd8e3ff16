"""The NIXL agent, and the peers that it has connected to. Use it from one thread at a time."""

import contextlib
import ctypes
import logging
import os
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from baton.contract import Peer
from baton.runtime.ucx import Transport
from baton.transfer import cuda_ipc
from baton.transfer.events import BlockPart
from baton.transfer.lease_words import WORD_BYTES, LeaseWords
from baton.transfer.ucx_log import ucx_log

logger = logging.getLogger(__name__)

_IDLE_PEER_SECONDS = 300
_LOG_SECONDS = 0.1
_PING, _PING_SECONDS = b"?", 1
# UCX shuts the lanes of a failed connection over its next few polls, and does not say when it has.
_SHUTDOWN_POLLS, _SHUTDOWN_POLL_SECONDS = 20, 0.001


class NixlError(Exception):
    """NIXL refused or failed an operation."""


class ReadFailed(NixlError):
    """A read failed after it had begun. Its pieces may still land, and NIXL cannot stop them."""


class PoolMemory(NamedTuple):
    address: int
    num_blocks: int
    block_bytes: int
    memory: Literal["DRAM", "VRAM"]
    device_index: int


@dataclass(frozen=True)
class Read:
    peer_name: str
    handle: Any


def merged_runs(sources: Sequence[int], targets: Sequence[int]) -> list[tuple[int, int, int]]:
    """(source, target, count) for blocks that are neighbours on both sides: NIXL pays per piece."""
    runs: list[tuple[int, int, int]] = []
    for source, target in zip(sources, targets, strict=True):
        if runs and source - runs[-1][0] == target - runs[-1][1] == runs[-1][2]:
            runs[-1] = (*runs[-1][:2], runs[-1][2] + 1)
        else:
            runs.append((source, target, 1))
    return runs


class NixlAgent:
    def __init__(self, pool: PoolMemory, word_tables: Sequence[LeaseWords]) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        if pool.memory == "VRAM":
            # Without it a read between two processes' GPU memory silently takes a slow path.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
            os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")  # see `cuda_ipc`
        # Where RDMA drivers are installed, UCX loads the system's libnl beside the wheel's own.
        # Unless the system's comes first, the two share their tables and the exit is a crash.
        with contextlib.suppress(OSError):
            ctypes.CDLL("libnl-route-3.so.200")
        self.pool = pool
        name = f"baton-{uuid.uuid4().hex[:12]}"
        with ucx_log().capturing():
            import nixl  # it reads the variables above as it loads

            with _as_nixl_error():
                # NIXL's own progress thread would spin a whole core while idle.
                config = nixl.nixl_agent_config(enable_prog_thread=False)
                self._agent = nixl.nixl_agent(name, config)
        self._disconnect_error = nixl.nixlRemoteDisconnectError
        with _as_nixl_error():
            size = pool.num_blocks * pool.block_bytes
            self._agent.register_memory([(pool.address, size, pool.device_index, "")], pool.memory)
            tables = [(table.address, table.num_bytes, 0, "") for table in word_tables]
            self._agent.register_memory(tables, "DRAM")
            metadata = self._agent.get_agent_metadata()
        handle = cuda_ipc.export(pool.address) if pool.memory == "VRAM" else b""
        self.peer = Peer(name, metadata, pool.memory, pool.device_index, pool.address, handle)
        self._mapped_pools: dict[str, int] = {}
        self._used_peers: set[str] = set()  # since the last sweep
        self._known_peers: set[str] = set()
        self._broken_peers: set[str] = set()
        self._disconnected_peers: set[str] = set()
        self._closed_peers: set[str] = set()  # disconnected, and UCX has had its time to shut down
        self._open_reads: Counter[str] = Counter()
        self._notifications: list[bytes] = []
        self._next_sweep = self._next_ping = self._next_log_read = 0.0

    def read_blocks(
        self,
        peer: Peer,
        sources: Sequence[int],
        targets: Sequence[int],
        part: BlockPart | None = None,
    ) -> Read:
        pool = self.pool
        part = part or BlockPart(pool.block_bytes, 0, 0, pool.block_bytes)
        if part.num_bytes == part.remote_block_bytes == pool.block_bytes:
            runs = np.array(merged_runs(sources, targets), np.uint64)
        else:
            runs = np.array([sources, targets, [1] * len(sources)], np.uint64).T
        lengths = runs[:, 2] * np.uint64(part.num_bytes)

        def descriptors(offsets: Any, address: int, device_index: int, memory: str) -> Any:
            devices = np.full(len(runs), device_index, np.uint64)
            pieces = np.stack((offsets + np.uint64(address), lengths, devices), axis=1)
            return self._agent.get_xfer_descs(pieces, memory)

        local = descriptors(
            runs[:, 1] * np.uint64(pool.block_bytes),
            *(pool.address + part.local_offset, pool.device_index, pool.memory),
        )
        remote = descriptors(
            runs[:, 0] * np.uint64(part.remote_block_bytes),
            *(peer.pool_address + part.remote_offset, peer.device_index, peer.memory),
        )
        return self._read(peer, local, remote)

    def read_word(self, peer: Peer, source: int, target: int) -> Read:
        local, remote = (
            self._agent.get_xfer_descs([(address, WORD_BYTES, 0)], "DRAM")
            for address in (target, source)
        )
        return self._read(peer, local, remote)

    def is_done(self, read: Read) -> bool:
        """Once this has returned True or raised `ReadFailed`, do not ask again.

        NIXL ends each read with a flush, so all earlier reads of that peer are then over too.
        """
        state = "ERR"
        try:
            with self._peer_errors(read.peer_name, ReadFailed):
                state = str(self._agent.check_xfer_state(read.handle))
                if state == "ERR":
                    raise NixlError("NIXL reported an error")
        finally:
            if state != "PROC":
                self._close(read)
        return state == "DONE"

    def is_connection_closed(self, peer: Peer) -> bool:
        """Whether the connection has failed and is closed, so that no more pieces come over it."""
        if peer.name not in self._disconnected_peers:
            return False
        if peer.name not in self._closed_peers:
            for _ in range(_SHUTDOWN_POLLS):
                time.sleep(_SHUTDOWN_POLL_SECONDS)
                self._progress()
            self._closed_peers.add(peer.name)
        return True

    def transport(self) -> Transport | None:
        """The one that reads of blocks take. It is known once a read has begun."""
        return ucx_log().transport(self.pool.memory)

    def finish_copies(self) -> None:
        """UCX queues copies on CUDA streams of its own, where they outlive their connection."""
        if self.pool.memory == "VRAM":
            torch.cuda.synchronize(self.pool.device_index)

    def notify(self, peer: Peer, notification: bytes) -> None:
        with self._peer_errors(peer.name):
            self._connect(peer)
            self._agent.send_notif(peer.name, notification)

    def take_notifications(self) -> list[bytes]:
        """Also drives NIXL forward: a peer's read of this side can wait on it."""
        self._progress()
        if (now := time.monotonic()) >= self._next_log_read:
            self._next_log_read = now + _LOG_SECONDS
            ucx_log().read_on()
        notifications, self._notifications = self._notifications, []
        return notifications

    def drop_stale_peers(self, now: float, keep: Set[str] = frozenset()) -> None:
        """Forget peers that failed, so that they are connected afresh, and those long unused.

        `keep` names those whose failed reads may go on. A new connection would say nothing of them.
        """
        if now >= self._next_ping:  # a mapping keeps a dead peer's GPU memory, so look for those
            self._next_ping = now + _PING_SECONDS
            for name in self._mapped_pools:
                with contextlib.suppress(NixlError), self._peer_errors(name):
                    self._agent.send_notif(name, _PING)
        if now >= self._next_sweep:
            self._broken_peers |= self._known_peers - self._used_peers
            self._used_peers.clear()
            self._next_sweep = now + _IDLE_PEER_SECONDS
        for name in self._broken_peers - self._open_reads.keys() - keep:
            self._broken_peers.remove(name)
            self._disconnected_peers.discard(name)
            self._closed_peers.discard(name)
            if name in self._known_peers:
                self._known_peers.remove(name)
                with contextlib.suppress(Exception):  # NIXL drops a disconnected peer by itself
                    self._agent.remove_remote_agent(name)
            if address := self._mapped_pools.pop(name, None):
                cuda_ipc.unmap_pool(address)

    def _progress(self) -> None:
        with _as_nixl_error():
            by_peer = self._agent.get_new_notifs()
        self._notifications += [
            notification
            for sent in by_peer.values()
            for notification in sent
            if notification != _PING
        ]

    def _read(self, peer: Peer, local: Any, remote: Any) -> Read:
        with self._peer_errors(peer.name):
            self._connect(peer)
            read = Read(peer.name, self._agent.initialize_xfer("READ", local, remote, peer.name))
        self._open_reads[peer.name] += 1
        try:
            with self._peer_errors(peer.name, ReadFailed):
                self._agent.transfer(read.handle)
        except ReadFailed:
            self._close(read)
            raise
        return read

    def _close(self, read: Read) -> None:
        """Free the handle. NIXL calls that an abort, but it stops nothing, even if it succeeds."""
        self._open_reads -= Counter([read.peer_name])
        try:
            read.handle.release()
        except Exception as error:  # the handle tries again when it is collected
            logger.warning("NIXL did not release a read of %s: %s", read.peer_name, error)

    def _connect(self, peer: Peer) -> None:
        self._used_peers.add(peer.name)
        if peer.name not in self._known_peers and peer.name != self.peer.name:
            self._agent.add_remote_agent(peer.metadata)
            self._known_peers.add(peer.name)
            if self.pool.memory == "VRAM" and (address := cuda_ipc.map_pool(peer.ipc_handle)):
                self._mapped_pools[peer.name] = address

    @contextlib.contextmanager
    def _peer_errors(self, peer_name: str, kind: type[NixlError] = NixlError) -> Iterator[None]:
        """Raise any error in the block as `kind`, and mark the peer as broken."""
        try:
            with _as_nixl_error(kind):
                yield
        except NixlError as error:
            self._broken_peers.add(peer_name)
            if isinstance(error.__cause__, self._disconnect_error):
                self._disconnected_peers.add(peer_name)
            raise


@contextlib.contextmanager
def _as_nixl_error(kind: type[NixlError] = NixlError) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's exceptions have no common base
        ucx_log().read_on()  # it has the cause, and the process may be about to end
        raise kind(str(error) or type(error).__name__) from error
