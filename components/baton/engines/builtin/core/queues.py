"""Where each sequence stands: in line, loading KV cache, or running."""

import bisect
from collections.abc import Callable

from baton.engines.builtin.core.fairness import LOOKAHEAD, MAX_PASSES, is_wide, place_in_line
from baton.engines.builtin.core.sequence import Sequence, SequenceGroup, SequenceStatus

_STANDS_FOR_ITS_REQUEST = ("waiting", "loading", "running")


class Queues:
    """One sequence at most stands in line for a wide request, and none while another of it runs.

    Its other preempted choices are deferred until they are needed, or only new wide requests wait.
    """

    def __init__(self, batch_size: int, count_uncached: Callable[[Sequence], int]) -> None:
        self.waiting: list[Sequence] = []  # by priority, then by arrival
        self.deferred: list[Sequence] = []
        self.loading: list[Sequence] = []
        self.running: list[Sequence] = []  # in the order of admission
        self._batch_size = batch_size
        self._count_uncached = count_uncached
        self._by_status: dict[SequenceStatus, list[Sequence]] = {
            "waiting": self.waiting,
            "deferred": self.deferred,
            "loading": self.loading,
            "running": self.running,
        }

    @property
    def oldest_waiting(self) -> Sequence:
        first, last = self.waiting[0], self.waiting[-1]
        if first.group.request.priority == last.group.request.priority:
            return first
        return min(self.waiting, key=lambda sequence: sequence.group.arrival)

    @property
    def due(self) -> Sequence | None:
        """The oldest that waits, if nobody may pass it any more."""
        if self.waiting and (oldest := self.oldest_waiting).group.times_passed >= MAX_PASSES:
            return oldest
        return None

    @property
    def is_turn_of_deferred(self) -> bool:
        if not self.deferred or self.due:
            return False
        return all(map(self._is_new_and_wide, self.waiting[:LOOKAHEAD]))

    def is_behind_deferred(self, sequence: Sequence) -> bool:
        """A new wide request lets those that run have their choices back first."""
        if not (self.deferred and self.running and self._is_new_and_wide(sequence)):
            return False
        return sequence.group.request.priority <= self.deferred[0].group.request.priority

    def move(self, sequence: Sequence, status: SequenceStatus) -> None:
        group = sequence.group
        if sequence.status in self._by_status:
            self._by_status[sequence.status].remove(sequence)
        sequence.status = "new"
        if status == "waiting" and is_wide(group, self._batch_size) and _is_represented(group):
            status = "deferred"
        if status == "waiting":
            sequence.num_uncached_tokens = self._count_uncached(sequence)
            bisect.insort(self.waiting, sequence, key=place_in_line)
        elif status in self._by_status:
            self._by_status[status].append(sequence)
        sequence.status = status
        if self.deferred and not _is_represented(group):
            for choice in group.sequences:
                if choice.status == "deferred":
                    self.move(choice, "waiting")
                    break

    def _is_new_and_wide(self, sequence: Sequence) -> bool:
        return not sequence.group.was_admitted and is_wide(sequence.group, self._batch_size)


def _is_represented(group: SequenceGroup) -> bool:
    return any(sequence.status in _STANDS_FOR_ITS_REQUEST for sequence in group.sequences)
