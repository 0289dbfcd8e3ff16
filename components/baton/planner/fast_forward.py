"""The engine's scheduler and pool, spared the work whose outcome is known beforehand."""

from collections.abc import Iterable
from collections.abc import Sequence as Items
from typing import Literal

from baton.engines.builtin.core.block_pool import BlockPool
from baton.engines.builtin.core.scheduler import Scheduler
from baton.engines.builtin.core.sequence import Sequence
from baton.engines.builtin.core.step import Step


class LendingScheduler(Scheduler):
    """Lends out its oldest streams, each of which gets one token of every step in any case.

    They keep their seats and their part of the budget, so that it decides as it would with them.
    """

    lent = 0

    def lend_oldest(self) -> Sequence:
        self.lent += 1
        return self.running.pop(0)

    def take_back(self, sequence: Sequence, new_tokens: int, new_blocks: list[int]) -> None:
        """Youngest first, for the order of preemption to stay as it was."""
        self.lent -= 1
        self.running.insert(0, sequence)
        sequence.token_ids += [0] * new_tokens
        sequence.blocks += new_blocks
        sequence.launched += new_tokens
        self._advance(sequence, sequence.launched)

    def schedule(self) -> Step | None:
        self._max_num_tokens -= self.lent
        step = super().schedule()
        self._max_num_tokens += self.lent
        return step

    def _admit(self, seats: int, budget: int) -> Sequence | None:
        return super()._admit(seats + self.lent, budget)


class CountingPool(BlockPool):
    """Where no prompts share a prefix, one block is as good as another, and a count will do."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        super().__init__(0, block_size)
        self.num_blocks = num_blocks
        self._leased = 0

    @property
    def available(self) -> int:
        return self.num_blocks - self._active - self._leased

    def counts(self) -> dict[Literal["free", "cached", "active", "leased"], int]:
        return {"free": self.available, "cached": 0, "active": self._active, "leased": self._leased}

    def is_writable(self, block: int) -> bool:
        return True

    def allocate(self, count: int) -> list[int]:
        self._active += count
        return [0] * count

    def lease(self, blocks: Iterable[int]) -> None:
        """Their holder must release them next, or they count twice."""
        self._leased += len(list(blocks))

    def release(self, blocks: Items[int], *, leased: bool = False) -> None:
        if leased:
            self._leased -= len(blocks)
        else:
            self._active -= len(blocks)
