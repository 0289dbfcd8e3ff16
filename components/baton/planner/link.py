"""The link over which a simulated worker pulls KV cache."""

from collections.abc import Callable
from functools import partial

from baton.engines.builtin.core import BlockPool, LoadCallback, Sequence, SequenceGroup
from baton.planner.clock import Clock


class SimulatedLink:
    """A `KVSource` whose loads only take time, and run one after another."""

    def __init__(
        self,
        seconds_per_token: float,
        pool: BlockPool,
        clock: Clock,
        on_pulled: Callable[[SequenceGroup, Callable[[], None]], None],
    ) -> None:
        """`on_pulled` gets the group, and the call that tells the scheduler."""
        self.tickets: set[SequenceGroup] = set()  # the groups whose prompts are still to be pulled
        self._seconds_per_token = seconds_per_token
        self._pool = pool
        self._clock = clock
        self._on_pulled = on_pulled
        self._free_at = 0.0

    def num_matched_tokens(self, sequence: Sequence, start: int) -> int | None:
        return sequence.group.prompt_len - start if sequence.group in self.tickets else None

    def load(self, sequence: Sequence, start: int, end: int, on_done: LoadCallback) -> None:
        num_tokens = self._pool.blocks_for(end) * self._pool.block_size - start
        seconds = num_tokens * self._seconds_per_token
        self._free_at = max(self._free_at, self._clock.now) + seconds
        self._clock.at(self._free_at, self._end_load, sequence.group, on_done)

    def _end_load(self, group: SequenceGroup, on_done: LoadCallback) -> None:
        self.tickets.remove(group)
        self._on_pulled(group, partial(on_done, True))
