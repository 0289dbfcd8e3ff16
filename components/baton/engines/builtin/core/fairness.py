"""Who goes first when requests compete for a step's tokens, its places or the pool. Pure."""

import math
from collections import Counter
from collections.abc import Iterable

from baton.engines.builtin.core.sequence import Sequence, SequenceGroup

MAX_PASSES = 16  # after that many admissions, the oldest waiting request is the next
MAX_PREEMPTIONS = 4  # after that many, a low priority no longer makes a request the victim
FIRST_PROMPT_SHARE = 4  # the prompt that was admitted first gets one in so many prompt tokens
LOOKAHEAD = 64  # only this many of the waiting requests may pass for being short
_SHORT_RATIO = 4  # passing a prompt of about the same length would gain nobody anything
_WIDE_SHARE = 8  # a request is wide if its choices would take more than one in so many places


def is_wide(group: SequenceGroup, batch_size: int) -> bool:
    return len(group.sequences) > _most_choices(batch_size)


def place_in_line(sequence: Sequence) -> tuple[float, int]:
    return -sequence.group.request.priority, sequence.group.arrival


def prompt_order(admitted: list[Sequence], waiting: list[Sequence]) -> list[Sequence]:
    """By priority, then the short ones by length, then the others by arrival."""
    keys: dict[Sequence, tuple[float, float]] = {}
    longest, is_blocked = 0, False
    for sequence in sorted((*admitted, *waiting[:LOOKAHEAD]), key=place_in_line):
        is_waiting = sequence.status == "waiting"
        length = sequence.num_new_tokens
        if is_waiting:  # its choices count too, so that a small request can pass a wide one
            length = sequence.num_uncached_tokens * sequence.num_seqs
        passes = length * _SHORT_RATIO <= longest and not (is_waiting and is_blocked)
        keys[sequence] = -sequence.group.request.priority, length if passes else math.inf
        longest = max(longest, length)
        # A newcomer would take the room that a preempted answer needs to go on.
        is_blocked |= is_waiting and sequence.group.was_admitted
    return sorted(keys, key=keys.__getitem__)


def leads_and_others(running: Iterable[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
    """Each request's first sequence, and then its further choices: every second, every third."""
    leads, turns = [], {}
    seen: Counter[SequenceGroup] = Counter()
    for sequence in running:
        if len(sequence.group.sequences) > 1:
            seen[sequence.group] += 1
            if seen[sequence.group] > 1:
                turns[sequence] = seen[sequence.group]
                continue
        leads.append(sequence)
    return leads, sorted(turns, key=turns.__getitem__)


def next_victim(running: list[Sequence], batch_size: int) -> Sequence:
    """The last admitted of the lowest priority, but a wide request's further choices go first."""
    highest = max(sequence.group.request.priority for sequence in running)
    further = set(leads_and_others(running)[1])
    has_narrow = not all(is_wide(sequence.group, batch_size) for sequence in running)

    def rank(sequence: Sequence) -> tuple[float, bool]:
        group = sequence.group
        is_spared = group.times_preempted >= MAX_PREEMPTIONS and sequence not in further
        yields = has_narrow and sequence in further and is_wide(group, batch_size)
        return -(highest if is_spared else group.request.priority), yields

    return max(reversed(running), key=rank)


def yielding_choices(further: list[Sequence], to: SequenceGroup, batch_size: int) -> list[Sequence]:
    """Those whose blocks a waiting request may take.

    Wide requests wait for each other, since they would otherwise end up with one choice each, and
    with a prompt in the pool for every choice that runs.
    """
    if is_wide(to, batch_size) and to.times_passed < MAX_PASSES:
        return []
    return [
        choice
        for choice in further
        if choice.group is not to
        and is_wide(choice.group, batch_size)
        and choice.group.request.priority <= to.request.priority
    ]


class Places:
    """The places in the batch. To a newcomer, no request takes more than the newcomer would."""

    def __init__(self, size: int, admitted: Iterable[Sequence], num_reserved: int) -> None:
        self._size = size
        self._widths: Counter[SequenceGroup] = Counter()  # of the requests with several choices
        self._num_single = num_reserved
        masked = set()
        for sequence in admitted:
            if not sequence.needs_mask:
                self.take(sequence)
            elif sequence.group not in masked:  # choices that wait for masks share one place
                masked.add(sequence.group)
                self._widths[sequence.group] += 1

    @property
    def num_taken(self) -> int:
        return min(self._num_single + self._widths.total(), self._size)

    @property
    def is_full(self) -> bool:
        return self.num_taken == self._size

    @property
    def all_have_requests(self) -> bool:
        return self._num_single + len(self._widths) >= self._size

    def has_room_for(self, newcomer: Sequence) -> bool:
        share = min(len(newcomer.group.sequences), _most_choices(self._size))
        return self._num_single + sum(min(w, share) for w in self._widths.values()) < self._size

    def take(self, sequence: Sequence) -> None:
        if len(sequence.group.sequences) > 1:
            self._widths[sequence.group] += sequence.num_seqs
        else:
            self._num_single += 1


def _most_choices(batch_size: int) -> int:
    return max(batch_size // _WIDE_SHARE, 1)
