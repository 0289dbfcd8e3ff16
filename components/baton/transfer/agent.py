"""The transfer thread. It alone talks to NIXL, so pulls and model steps run side by side."""

import contextlib
import logging
import struct
import threading
import time
from collections.abc import Callable, Sequence
from queue import Empty, Queue

import torch

from baton.contract import Lease
from baton.contract.background import start_thread
from baton.transfer.events import Pull, TransferCrashed, TransferEvent
from baton.transfer.lease_words import LeaseWords
from baton.transfer.leases import LeaseTable
from baton.transfer.nixl_agent import NixlAgent, NixlError, PoolMemory
from baton.transfer.pulls import Puller

logger = logging.getLogger(__name__)

_NOTIFICATION = struct.Struct("<?Q")  # whether to keep the lease, and its word
_RENEWALS_PER_LEASE = 3

# NIXL moves only while it is polled, on both sides, and polling costs processor time.
_BUSY_POLL_SECONDS = 0.0002
_BUSY_FOR_SECONDS = 0.05  # after any sign of a handoff, since its next part follows closely
_LEASED_POLL_SECONDS = 0.002
_IDLE_POLL_SECONDS = 0.1  # never off: a pull that comes too late still needs its answer


class TransferAgent:
    """Serves both roles over one block-major pool. Its methods return at once, from any thread."""

    def __init__(
        self,
        pool: torch.Tensor,
        post: Callable[[TransferEvent | TransferCrashed], None],
        lease_seconds: float,
        timeout_seconds: float,
        words_descriptor: int | None = None,
        max_parts: int = 1,
    ) -> None:
        """An engine's ranks share one file of words. A block may come in `max_parts` pulls."""
        self._pool = pool  # NIXL holds only its address
        self._post = post
        memory = PoolMemory(
            address=pool.data_ptr(),
            num_blocks=len(pool),
            block_bytes=pool[0].nbytes,
            memory="VRAM" if pool.is_cuda else "DRAM",
            device_index=pool.device.index or 0,
        )
        # Each lease and each pull has a block of its own, so neither outnumbers the blocks.
        granted_words = LeaseWords(len(pool), words_descriptor)
        pulled_words = LeaseWords(len(pool) * max_parts)
        self._shared_words = None if words_descriptor is None else granted_words
        self._nixl = NixlAgent(memory, [granted_words, pulled_words])
        self.peer, self.words_address = self._nixl.peer, granted_words.address
        self._leases = LeaseTable(self._nixl.peer, granted_words, lease_seconds)
        self._leases_lock = threading.Lock()
        self._puller = Puller(self._nixl, pulled_words, timeout_seconds, post, time.monotonic)
        self._renewals: dict[Lease, float] = {}
        self._busy_until = 0.0
        self._closing = False
        self._iterations = 0
        self._tasks: Queue[Callable[[], None]] = Queue()
        self._thread = start_thread(
            "transfer", self._run, lambda error: post(TransferCrashed(error))
        )

    def grant(self, blocks: Sequence[int]) -> Lease:
        """Lease out blocks whose writes are complete. They come back in a `LeaseEnded`."""
        with self._leases_lock:
            lease = self._leases.grant(blocks, time.monotonic())
        self.expect_reads()
        return lease

    def expect_reads(self) -> None:
        """Wake the thread, for the pull that follows a grant."""
        self._tasks.put(lambda: None)

    def keep(self, lease: Lease) -> None:
        """Renew a peer's lease until `release`."""
        self._tasks.put(lambda: self._renew(lease))

    def pull(self, pull: Pull) -> None:
        """Start a pull. One `PullEnded` and one `PullSettled` follow."""
        self._tasks.put(lambda: self._puller.start(pull))

    def release(self, lease: Lease) -> None:
        """End a lease, whoever granted it."""
        self._tasks.put(lambda: self._release(lease))

    def thread_progress(self) -> dict[str, int]:
        """A count that grows while the thread is well, even when it has nothing to do."""
        return {"transfer": self._iterations}

    def close(self) -> None:
        self._closing = True
        self._tasks.put(lambda: None)
        self._thread.join(timeout=5)

    def _run(self) -> None:
        if self._pool.is_cuda:
            torch.cuda.set_device(self._pool.device)
        while not (self._closing and self._tasks.empty()):
            with contextlib.suppress(Empty):
                self._tasks.get(timeout=self._poll_seconds())()
                self._busy_until = time.monotonic() + _BUSY_FOR_SECONDS
            self._poll()
            self._iterations += 1

    def _poll_seconds(self) -> float:
        if self._puller.busy or time.monotonic() < self._busy_until:
            return _BUSY_POLL_SECONDS
        is_leased = self._leases or (self._shared_words is not None and self._shared_words.any())
        return _LEASED_POLL_SECONDS if is_leased or self._renewals else _IDLE_POLL_SECONDS

    def _poll(self) -> None:
        for notification in self._nixl.take_notifications():
            self._on_notification(notification)
        self._puller.poll()
        now = time.monotonic()
        for lease in [lease for lease, due in self._renewals.items() if due <= now]:
            self._renew(lease)
        with self._leases_lock:
            for ended in self._leases.expire(now):
                self._post(ended)
        self._nixl.drop_stale_peers(now, keep=self._puller.peer_names)

    def _renew(self, lease: Lease) -> None:
        self._renewals[lease] = time.monotonic() + lease.seconds / _RENEWALS_PER_LEASE
        self._notify(lease, keep=True)

    def _release(self, lease: Lease) -> None:
        self._renewals.pop(lease, None)
        self._notify(lease, keep=False)

    def _notify(self, lease: Lease, keep: bool) -> None:
        notification = _NOTIFICATION.pack(keep, lease.word)
        if lease.peer.name == self._nixl.peer.name:
            self._on_notification(notification)
            return
        try:
            self._nixl.notify(lease.peer, notification)
        except NixlError as error:  # the lease expires by itself, and a pull will name the cause
            logger.debug("A lease notice to %s was lost: %s", lease.peer.name, error)

    def _on_notification(self, notification: bytes) -> None:
        if len(notification) != _NOTIFICATION.size:
            logger.warning(
                "Ignoring a NIXL notice of %d bytes from an unknown sender", len(notification)
            )
            return
        keep, word = _NOTIFICATION.unpack(notification)
        now = time.monotonic()
        self._busy_until = now + _BUSY_FOR_SECONDS
        with self._leases_lock:
            if keep:
                self._leases.renew(word, now)
            elif ended := self._leases.release(word):
                self._post(ended)
