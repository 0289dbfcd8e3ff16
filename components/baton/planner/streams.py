"""A worker's running answers, advanced together by arithmetic instead of token by token."""

import bisect
import heapq
import itertools
from collections.abc import Callable, Collection

from baton.engines.builtin.core import Sequence
from baton.planner.fast_forward import LendingScheduler


class Streams:
    """`returned` hears of each stream that goes back: its new tokens, and its longest step."""

    def __init__(
        self, scheduler: LendingScheduler, returned: Callable[[Sequence, int, float], None]
    ) -> None:
        self.cached_tokens = 0  # which each step reads
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._returned = returned
        self._steps = 0
        self._since: dict[Sequence, int] = {}  # the step at which each joined, oldest first
        self._ends: list[tuple[int, int, Sequence]] = []  # a heap, with some that have left
        self._order = itertools.count()
        self._growing = [0] * self._pool.block_size  # how many need a block, by step in a cycle
        self._new_blocks: list[int] = []
        self._slowest: list[tuple[int, float]] = []  # steps that no later one was as slow as

    def borrow(self, sampled: Collection[Sequence]) -> None:
        """Take the scheduler's oldest sequences, as far as they have just sampled a token."""
        running = self._scheduler.running
        while running and running[0] in sampled:
            sequence = self._scheduler.lend_oldest()
            self._since[sequence] = self._steps
            self.cached_tokens += sequence.num_computed_tokens
            self._growing[(self._steps - sequence.num_computed_tokens) % len(self._growing)] += 1
            heapq.heappush(self._ends, (self._end_of(sequence), next(self._order), sequence))

    def make_room(self) -> None:
        """Take blocks for one step. If there are too few, the scheduler must preempt someone."""
        while self.blocks_for(1) > self._pool.num_available:
            self._give_back(next(reversed(self._since)))
        self.allocate(0, 1)

    def blocks_for(self, steps: int) -> int:
        size = len(self._growing)
        start, rest = self._steps % size, steps % size
        wrapped = self._growing[: max(0, start + rest - size)]
        whole = steps // size * len(self._since)
        return whole + sum(self._growing[start : start + rest]) + sum(wrapped)

    def allocate(self, first_step: int, steps: int) -> None:
        if count := self.blocks_for(steps) - self.blocks_for(first_step):
            self._new_blocks += self._pool.allocate(count)

    def steps_until_change(self) -> int:
        """How many can run before a stream ends or the pool is full. The first has its blocks."""
        steps, room = self._next_end() - self._steps, self._pool.num_available + self.blocks_for(1)
        if self.blocks_for(steps) <= room:
            return steps
        return bisect.bisect_right(range(steps), room, key=self.blocks_for) - 1

    def advance(self, steps: int, longest_step: float) -> None:
        self._steps += steps
        self.cached_tokens += steps * len(self._since)
        while self._slowest and self._slowest[-1][1] <= longest_step:
            self._slowest.pop()
        self._slowest.append((self._steps, longest_step))

    def take_ended(self) -> list[Sequence]:
        ended = []
        while self._since and self._next_end() == self._steps:
            ended.append(self._ends[0][2])
            self._give_back(ended[-1])
        return ended

    def _end_of(self, sequence: Sequence) -> int:
        group = sequence.group
        return self._since[sequence] + group.max_tokens + group.prompt_len - len(sequence.token_ids)

    def _next_end(self) -> int:
        while True:
            end, _, sequence = self._ends[0]
            if sequence in self._since and end == self._end_of(sequence):
                return end
            heapq.heappop(self._ends)

    def _give_back(self, sequence: Sequence) -> None:
        since = self._since.pop(sequence)
        tokens = self._steps - since
        self.cached_tokens -= sequence.num_computed_tokens + tokens
        self._growing[(since - sequence.num_computed_tokens) % len(self._growing)] -= 1
        kept = len(self._new_blocks) + len(sequence.block_table)
        kept -= self._pool.blocks_for(sequence.num_computed_tokens + tokens)
        self._scheduler.take_back(sequence, tokens, self._new_blocks[kept:])
        del self._new_blocks[kept:]
        if tokens:
            first = bisect.bisect_left(self._slowest, (since + 1, 0.0))
            self._returned(sequence, tokens, self._slowest[first][1])
