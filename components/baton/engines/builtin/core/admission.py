"""Gives a waiting sequence its blocks, and has them filled with what need not be computed."""

from collections.abc import Callable
from functools import partial

from baton.engines.builtin.core.block_pool import BlockPool
from baton.engines.builtin.core.fairness import Places
from baton.engines.builtin.core.prefix_cache import Load, Match, PrefixCache
from baton.engines.builtin.core.queues import Queues
from baton.engines.builtin.core.sequence import Sequence, SequenceGroup


class Admission:
    def __init__(
        self,
        pool: BlockPool,
        cache: PrefixCache,
        queues: Queues,
        on_loaded: Callable[[Sequence, int], None],
        on_failed_load: Callable[[Sequence], None],
    ) -> None:
        self.admitted: list[SequenceGroup] = []
        self.needing_encoder: list[SequenceGroup] = []
        self._pool = pool
        self._cache = cache
        self._queues = queues
        self._on_loaded = on_loaded
        self._on_failed_load = on_failed_load

    def admit(
        self, sequence: Sequence, places: Places, num_promised: int, has_budget: bool
    ) -> bool:
        """Take blocks for all its tokens, if they fit beside `num_promised` that others need."""
        group, pool = sequence.group, self._pool
        if not places.has_room_for(sequence):
            return False
        match = self._cache.match(sequence)
        if not match.loads and not has_budget:
            return False
        if match.num_tokens < group.images_end and not group.embeddings:
            # It had counted on a KV source for its images, or has been preempted since.
            self._queues.move(sequence, "waiting_for_encoder")
            self.needing_encoder.append(group)
            return False
        if self._num_missing(sequence, match, places, num_promised):
            return False
        num_new_blocks = pool.blocks_for(len(sequence.token_ids)) - len(match.blocks)
        sequence.block_table = pool.hold(match.blocks) + pool.allocate(num_new_blocks)
        sequence.num_cached_blocks = len(match.blocks)
        sequence.num_computed_tokens = len(match.blocks) * pool.block_size
        sequence.num_scheduled_tokens = sequence.num_computed_tokens
        if not group.was_admitted:
            group.local_cached_tokens = match.num_cached_tokens
        self.admitted.append(group)
        places.take(sequence)
        self._queues.move(sequence, "loading" if match.loads else "running")
        if match.loads:
            self._begin_load(sequence, match.loads)
        return True

    def num_missing_blocks(self, sequence: Sequence, places: Places, num_promised: int) -> int:
        return self._num_missing(sequence, self._cache.match(sequence), places, num_promised)

    def _num_missing(self, sequence: Sequence, match: Match, places: Places, promised: int) -> int:
        num_new_blocks = self._pool.blocks_for(len(sequence.token_ids)) - len(match.blocks)
        # Without a spare block for each running sequence, preemption would soon undo this.
        num_spare = 0 if sequence.group.request.phase == "prefill" else places.num_taken
        num_available = self._pool.num_available_after_holding(match.blocks)
        return max(num_new_blocks + num_spare + promised - num_available, 0)

    def _begin_load(self, sequence: Sequence, loads: list[Load]) -> None:
        source, start, end = loads[0]
        source.load(sequence, start, end, partial(self._end_load, sequence, loads))

    def _end_load(self, sequence: Sequence, loads: list[Load], succeeded: bool) -> None:
        if sequence.status == "finished":
            return
        if not succeeded:
            self._on_failed_load(sequence)
        elif loads[1:]:
            sequence.num_computed_tokens = sequence.num_scheduled_tokens = loads[0].end
            self._cache.add_full_blocks(sequence)
            self._begin_load(sequence, loads[1:])
        else:
            self._queues.move(sequence, "running")
            self._on_loaded(sequence, loads[0].end)
