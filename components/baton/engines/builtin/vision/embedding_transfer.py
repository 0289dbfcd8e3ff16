"""Embeddings between engines: copied into a small pool of blocks, which are leased and pulled."""

import asyncio
import contextlib
from collections.abc import Callable

import torch

from baton.contract import Lease
from baton.engines.builtin.core.block_pool import BlockPool
from baton.transfer.agent import TransferAgent
from baton.transfer.events import (
    LeaseEnded,
    Pull,
    PullEnded,
    PullSettled,
    TransferCrashed,
    TransferEvent,
)

BLOCK_BYTES = 2**16
POOL_BYTES = 2**28  # of which only the pages that were ever used take memory


class PullFailed(Exception):
    """Its message is the cause, to follow the word "because"."""


class EmbeddingTransfer:
    """Use it on `loop`, except for `release`, `thread_progress` and `close`."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        lease_seconds: float,
        timeout_seconds: float,
        on_change: Callable[[TransferCrashed | None], None],
    ) -> None:
        self.open_leases = 0
        self.expired_leases = 0
        self._loop = loop
        self._on_change = on_change
        self._memory = torch.empty(POOL_BYTES // BLOCK_BYTES, BLOCK_BYTES, dtype=torch.uint8)
        self._pool = BlockPool(len(self._memory), BLOCK_BYTES)
        self._outcomes: dict[Pull, asyncio.Future[str | None]] = {}
        self._agent = TransferAgent(self._memory, self._post, lease_seconds, timeout_seconds)

    def offer(self, rows: torch.Tensor) -> Lease | None:
        """None while other leases fill the pool."""
        if (blocks := self._allocate(rows)) is None:
            return None
        for block, piece in zip(blocks, _pieces(rows), strict=True):
            self._memory[block, : len(piece)] = piece
        self.open_leases += 1
        return self._agent.grant(blocks)

    async def pull(self, lease: Lease, rows: torch.Tensor) -> None:
        """Fill `rows`, or raise `PullFailed`. The lease stays the caller's to release."""
        if len(lease.blocks) != self._pool.blocks_for(rows.nbytes):
            raise PullFailed("the encoder's lease has another size than the image's embeddings")
        if (blocks := self._allocate(rows)) is None:
            raise PullFailed("other pulls fill the memory that it would land in")
        # The pull has references of its own, since a read can outlive its request.
        pull = Pull(lease, lease.blocks, tuple(self._pool.hold(blocks)), peer_role="encode")
        outcome = self._outcomes[pull] = self._loop.create_future()
        self._agent.pull(pull)
        try:
            if (failure := await outcome) is not None:
                raise PullFailed(failure)
            for block, piece in zip(blocks, _pieces(rows), strict=True):
                piece.copy_(self._memory[block, : len(piece)])
        finally:
            self._pool.release(blocks)

    def release(self, lease: Lease) -> None:
        self._agent.release(lease)

    def thread_progress(self) -> dict[str, int]:
        return {f"image {name}": turns for name, turns in self._agent.thread_progress().items()}

    def close(self) -> None:
        self._agent.close()

    def _allocate(self, rows: torch.Tensor) -> list[int] | None:
        count = self._pool.blocks_for(rows.nbytes)
        return self._pool.allocate(count) if count <= self._pool.num_available else None

    def _post(self, event: TransferEvent | TransferCrashed) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._handle, event)

    def _handle(self, event: TransferEvent | TransferCrashed) -> None:
        match event:
            case PullEnded():
                if not (outcome := self._outcomes.pop(event.pull)).cancelled():
                    outcome.set_result(event.failure)
            case PullSettled():
                self._pool.release(event.pull.local_blocks)
            case LeaseEnded():
                self._pool.release(event.blocks)
                self.open_leases -= 1
                if event.expired:
                    self.expired_leases += 1
                self._on_change(None)
            case TransferCrashed():
                self._on_change(event)


def _pieces(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.split(rows.view(-1).view(torch.uint8), BLOCK_BYTES)
