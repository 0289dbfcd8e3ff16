"""Run as a child: one side of a handoff, by the same agent that the built-in engine uses.

python -m baton.doctor.transfer_child source|target cpu|cuda
"""

import sys
from queue import Queue

import msgspec
import torch

from baton.contract import Lease
from baton.doctor.child import answer, run_as_child
from baton.doctor.transfer import BLOCK_BYTES, BLOCKS, Timing
from baton.transfer.agent import TransferAgent
from baton.transfer.events import Pull, PullEnded, TransferCrashed, TransferEvent

_ROUNDS = 6  # the first also meets the peer, and is not timed
_LEASE_SECONDS = 600
_PULL_SECONDS = 20

Inbox = Queue[TransferEvent | TransferCrashed]


def _main(side: str, device: str) -> None:
    shape = (BLOCKS[device], BLOCK_BYTES // torch.int32.itemsize)
    pool = torch.empty(shape, dtype=torch.int32, device=device)
    inbox: Inbox = Queue()
    agent = TransferAgent(pool, inbox.put, _LEASE_SECONDS, _PULL_SECONDS)
    if side == "source":
        for block in range(len(pool)):
            pool[block] = _pattern(pool, block)
        _finish_writes(pool)
        answer(agent.grant(range(len(pool))))
        sys.stdin.read()
    else:
        lease = msgspec.json.decode(sys.stdin.readline(), type=Lease)
        seconds = [_pull(agent, inbox, pool, lease) for _ in range(_ROUNDS)]
        answer(Timing(pool.nbytes, seconds[1:]))


def _pull(agent: TransferAgent, inbox: Inbox, pool: torch.Tensor, lease: Lease) -> float:
    pool.zero_()
    _finish_writes(pool)
    targets = tuple(reversed(lease.blocks))  # so that no two merge, as in a pool long in use
    agent.keep(lease)  # as decode does, which makes the source poll at its busy pace
    agent.pull(Pull(lease, lease.blocks, targets))
    while not isinstance(event := inbox.get(), PullEnded):
        if isinstance(event, TransferCrashed):
            raise event.error
    if event.failure is not None:
        raise RuntimeError(event.failure)
    for source, target in zip(lease.blocks, targets, strict=True):
        if not torch.equal(pool[target], _pattern(pool, source)):
            raise RuntimeError(f"block {source} arrived with other bytes than were sent")
    return event.seconds


def _pattern(pool: torch.Tensor, block: int) -> torch.Tensor:
    """No two numbers of the pool are the same, and none is 0."""
    first = 1 + block * pool.shape[1]
    return torch.arange(first, first + pool.shape[1], dtype=pool.dtype, device=pool.device)


def _finish_writes(pool: torch.Tensor) -> None:
    if pool.is_cuda:  # NIXL does not order itself with CUDA's streams
        torch.cuda.synchronize(pool.device)


if __name__ == "__main__":
    run_as_child(lambda: _main(*sys.argv[1:]))
