"""Fills one step from the running sequences, and admits waiting ones as its budget allows."""

from collections import deque

from msgspec.structs import replace

from baton.arithmetic import ceil_div
from baton.contract.limits import MAX_CHOICES
from baton.engines.builtin.core import fairness
from baton.engines.builtin.core.admission import Admission
from baton.engines.builtin.core.block_pool import BlockPool
from baton.engines.builtin.core.budget import StepBudget
from baton.engines.builtin.core.fairness import Places
from baton.engines.builtin.core.queues import Queues
from baton.engines.builtin.core.sequence import Sequence
from baton.engines.builtin.core.step import ScheduledSequence, SchedulerOutput


class _Gate:
    """Admits the requests of one step, and keeps the bounds on passing."""

    def __init__(
        self, queues: Queues, admission: Admission, places: Places, num_promised: int
    ) -> None:
        self.is_open = True  # once one has been refused, only the first in line may still try
        self.has_skipped = False
        self._is_shut = False  # once the first in line, or one that is due, has been refused
        self._queues = queues
        self._admission = admission
        self._room = places, num_promised

    def admit_due(self) -> list[Sequence]:
        """It needs no budget, since others could use that up in every step."""
        admitted = []
        while not self._is_shut and (due := self._queues.due):
            if self._admission.admit(due, *self._room, has_budget=True):
                admitted.append(due)
            else:
                self.is_open, self._is_shut = False, True
        return admitted

    def admit(self, sequence: Sequence, has_budget: bool) -> None:
        queues = self._queues
        is_first, oldest = sequence is queues.waiting[0], queues.oldest_waiting.group
        if self._is_shut or not (is_first or self.is_open):
            return
        if queues.is_behind_deferred(sequence):
            self.has_skipped = True  # those behind it go on, since the deferred wait for them
        elif not self._admission.admit(sequence, *self._room, has_budget):
            self.is_open, self._is_shut = False, is_first
        elif sequence.group is not oldest:
            oldest.times_passed += 1


class StepBuilder:
    """The new blocks of the running sequences that it is given must fit in the pool."""

    def __init__(
        self,
        pool: BlockPool,
        queues: Queues,
        admission: Admission,
        budget: StepBudget,
        max_sequences: int,
    ) -> None:
        self._pool = pool
        self._queues = queues
        self._admission = admission
        self._budget = budget
        self._max_sequences = max_sequences
        self._scheduled: dict[Sequence, ScheduledSequence] = {}
        self._blocks_to_copy: list[tuple[int, int]] = []
        self._num_children = 0  # they sample too, and the warm-up has left memory for only so many

    def build(self) -> SchedulerOutput:
        sequences = sorted(self._scheduled.values(), key=lambda scheduled: scheduled.is_prefill)
        return SchedulerOutput(sequences, self._blocks_to_copy)

    def add_decodes(self, sequences: list[Sequence]) -> None:
        """As many as there are places for. The budget has paid for them."""
        for sequence in sequences[: self._num_free_places]:
            self._add(sequence, 1)

    def add_prompts(self, prompts: list[Sequence], places: Places, later: list[Sequence]) -> None:
        """Share the budget among `prompts` and waiting requests. `later` keep their blocks."""
        budget, waiting = self._budget, self._queues.waiting
        line = deque(fairness.prompt_order(prompts, [] if places.all_have_requests else waiting))
        set_aside = {}
        if prompts and line[0] is not (first := prompts[0]):
            start = first.num_scheduled_tokens
            share = ceil_div(budget.spare_chunk(start), fairness.FIRST_PROMPT_SHARE)
            set_aside[first] = min(share, first.num_new_tokens)
            budget.spend_chunk(start, set_aside[first])
        num_promised = sum(num_new_blocks(self._pool, each) for each in prompts + later)
        gate = _Gate(self._queues, self._admission, places, num_promised)
        while line:
            sequence = line.popleft()
            if sequence.status == "waiting":
                line += gate.admit_due()
            if sequence.status == "waiting":
                gate.admit(sequence, budget.has_room)
            self._add_chunk(sequence, set_aside.get(sequence, 0))
            if not line and gate.is_open and not (gate.has_skipped or places.all_have_requests):
                line += fairness.prompt_order([], waiting)  # those beyond the lookahead

    def add_recomputing(self, choices: list[Sequence]) -> None:
        for sequence in choices[: self._num_free_places]:
            self._add_chunk(sequence)

    def add_deferred(self, places: Places) -> None:
        deferred = self._queues.deferred
        while deferred and not places.is_full:
            sequence = deferred[0]
            if not self._admission.admit(sequence, places, 0, self._budget.has_room):
                return
            self._add_chunk(sequence)

    def add_drafts(self, drafts: dict[Sequence, list[int]]) -> None:
        """They take only the blocks that are left, so they never cause a preemption."""
        pool = self._pool
        for sequence, proposed in drafts.items():
            if (scheduled := self._scheduled.get(sequence)) is None:
                continue
            table = sequence.block_table
            room = (len(table) + pool.num_available) * pool.block_size - scheduled.end
            if draft_ids := proposed[:room]:
                table += pool.allocate(pool.blocks_for(scheduled.end + len(draft_ids)) - len(table))
                self._scheduled[sequence] = replace(
                    scheduled,
                    token_ids=scheduled.token_ids + draft_ids,
                    block_table=list(table),
                    num_logits=1 + len(draft_ids),
                    num_drafts=len(draft_ids),
                )

    @property
    def _num_free_places(self) -> int:
        return self._max_sequences - len(self._scheduled)

    def _add_chunk(self, sequence: Sequence, num_paid: int = 0) -> None:
        """Add as much as the budget allows, beyond tokens that it has paid for already."""
        if sequence.status != "running" or sequence.needs_mask or sequence in self._scheduled:
            return
        budget, start = self._budget, sequence.num_scheduled_tokens + num_paid
        if count := min(sequence.num_new_tokens - num_paid, budget.spare_chunk(start)):
            budget.spend_chunk(start, count)
        if count + num_paid == sequence.num_new_tokens:
            budget.begin_stream()
        if count + num_paid:
            self._add(sequence, count + num_paid)

    def _add(self, sequence: Sequence, count: int) -> None:
        pool, table, start = self._pool, sequence.block_table, sequence.num_scheduled_tokens
        end = start + count
        child_ids: tuple[int, ...] = ()
        if sequence.children and end == sequence.group.prompt_len:
            if self._num_children + len(sequence.children) > MAX_CHOICES:
                if count > 1:
                    self._add(sequence, count - 1)
                return
            self._num_children += len(sequence.children)
            child_ids = tuple(child.seq_id for child in sequence.children)
        if _must_copy_on_write(pool, sequence):
            index = start // pool.block_size
            (copy,) = pool.allocate(1)
            # The step takes over the reference to the source, until the copy is done.
            self._blocks_to_copy.append((table[index], copy))
            table[index] = copy
        num_blocks = pool.blocks_for(end)
        if num_blocks > len(table):
            table += pool.allocate(num_blocks - len(table))
        self._scheduled[sequence] = ScheduledSequence(
            seq_id=sequence.seq_id,
            token_ids=[0] if sequence.input_pending else sequence.token_ids[start:end],
            start=start,
            block_table=table[:num_blocks],
            num_logits=1 if count == sequence.num_new_tokens else 0,
            child_ids=child_ids,
            input_pending=sequence.input_pending,
            scored_ids=sequence.group.scored_ids(start, end),
        )
        sequence.num_scheduled_tokens = end
        sequence.steps_in_flight += 1


def num_new_blocks(pool: BlockPool, sequence: Sequence) -> int:
    """How many a running sequence needs before it can sample its next token."""
    end = sequence.num_scheduled_tokens + sequence.num_new_tokens
    return pool.blocks_for(end) - len(sequence.block_table) + _must_copy_on_write(pool, sequence)


def _must_copy_on_write(pool: BlockPool, sequence: Sequence) -> bool:
    """Choices share their prompt's last block until they write to it."""
    index, offset = divmod(sequence.num_scheduled_tokens, pool.block_size)
    return offset > 0 and not pool.is_writable(sequence.block_table[index])
