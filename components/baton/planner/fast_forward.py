"""The engine's scheduler and pool, spared the work whose outcome is known beforehand."""

import collections.abc

from baton.engines.builtin.core import BlockPool, BlockState, Scheduler, SchedulerOutput, Sequence


class LendingScheduler(Scheduler):
    """It lends out its oldest streams, each of which gets one token of every step in any case.

    Their places and tokens stay reserved, so that it decides as it would with them.
    """

    num_lent = 0

    def lend_oldest(self) -> Sequence:
        self.num_lent += 1
        return self.running.pop(0)

    def take_back(self, sequence: Sequence, num_new_tokens: int, new_blocks: list[int]) -> None:
        """Take the youngest back first, so that the order of preemption stays as it was."""
        self.num_lent -= 1
        self.running.insert(0, sequence)
        sequence.token_ids += [0] * num_new_tokens
        sequence.block_table += new_blocks
        self.mark_computed(sequence, sequence.num_computed_tokens + num_new_tokens)

    def schedule(self, num_reserved: int = 0) -> SchedulerOutput | None:
        return super().schedule(num_reserved + self.num_lent)


class CountingPool(BlockPool):
    """Where no prompts share a prefix, one block is as good as another, and a count will do."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        super().__init__(0, block_size)
        self.num_blocks = num_blocks
        self._held = self._leased = 0

    @property
    def num_available(self) -> int:
        return self.num_blocks - self._held - self._leased

    def counts(self) -> dict[BlockState, int]:
        free = self.num_available
        return {"free": free, "cached": 0, "active": self._held, "leased": self._leased}

    def is_writable(self, block: int) -> bool:
        return True

    def allocate(self, count: int) -> list[int]:
        self._held += count
        return [0] * count

    def lease(self, blocks: collections.abc.Sequence[int]) -> None:
        """Their holder must release them next, or they count twice."""
        self._leased += len(blocks)

    def release(self, blocks: collections.abc.Sequence[int], *, leased: bool = False) -> None:
        if leased:
            self._leased -= len(blocks)
        else:
            self._held -= len(blocks)
