"""Where each sequence stands: in line, loading KV cache, or running."""

import bisect
from collections.abc import Callable

from baton.engines.builtin.core.fairness import MAX_PASSES, place_in_line
from baton.engines.builtin.core.sequence import Sequence, SequenceGroup, SequenceStatus

_STANDS_FOR_ITS_REQUEST = ("waiting", "loading", "running")


class Queues:
    """One sequence at most stands in line for a request, and none while another of it runs.

    Its other preempted choices are deferred until they are needed, or until nobody else waits.
    """

    def __init__(self, count_uncached: Callable[[Sequence], int]) -> None:
        self.waiting: list[Sequence] = []  # by priority, then by arrival
        self.deferred: list[Sequence] = []
        self.loading: list[Sequence] = []
        self.running: list[Sequence] = []  # in the order of admission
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
        oldest = self.oldest_waiting
        return oldest if oldest.group.times_passed >= MAX_PASSES else None

    def move(self, sequence: Sequence, status: SequenceStatus) -> None:
        group = sequence.group
        if sequence.status in self._by_status:
            self._by_status[sequence.status].remove(sequence)
        sequence.status = "new"
        if status == "waiting" and _is_represented(group):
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


def _is_represented(group: SequenceGroup) -> bool:
    return any(sequence.status in _STANDS_FOR_ITS_REQUEST for sequence in group.sequences)
