"""Fills one step from the running sequences, and admits waiting ones as its budget allows."""

from collections.abc import Iterator

from msgspec.structs import replace

from baton.arithmetic import ceil_div
from baton.engines.builtin.core import fairness
from baton.engines.builtin.core.admission import Admission
from baton.engines.builtin.core.block_pool import BlockPool
from baton.engines.builtin.core.budget import StepBudget
from baton.engines.builtin.core.fairness import Places
from baton.engines.builtin.core.queues import Queues
from baton.engines.builtin.core.sequence import Sequence
from baton.engines.builtin.core.step import ScheduledSequence, SchedulerOutput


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
        order = fairness.prompt_order(prompts, [] if places.all_have_requests else waiting)
        set_aside = {}
        if prompts and order[0] is not (first := prompts[0]):
            start = first.num_scheduled_tokens
            share = ceil_div(budget.spare_chunk(start), fairness.FIRST_PROMPT_SHARE)
            set_aside[first] = min(share, first.num_new_tokens)
            budget.spend_chunk(start, set_aside[first])
        num_promised = sum(num_new_blocks(self._pool, each) for each in prompts + later)
        for sequence in self._admit_in_turn(order, places, num_promised):
            self._add_chunk(sequence, set_aside.get(sequence, 0))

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

    def _admit_in_turn(
        self, order: list[Sequence], places: Places, num_promised: int
    ) -> Iterator[Sequence]:
        """Yield each in its turn, admitted if it could be. `order` grows with those that follow."""
        queues, admit = self._queues, self._admission.admit
        may_admit = may_pass = True
        for turn, sequence in enumerate(order, start=1):
            if may_admit and sequence.status == "waiting" and (due := queues.due):
                may_admit = admit(due, places, num_promised, has_budget=True)
                order.append(due)
            if may_admit and sequence.status == "waiting":
                is_first, oldest = sequence is queues.waiting[0], queues.oldest_waiting
                if (is_first or may_pass) and admit(
                    sequence, places, num_promised, self._budget.has_room
                ):
                    oldest.group.times_passed += sequence is not oldest
                else:
                    may_admit, may_pass = not is_first, False
            yield sequence
            if turn == len(order) and may_admit and may_pass and not places.all_have_requests:
                order += fairness.prompt_order([], queues.waiting)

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
        if _must_copy_on_write(pool, sequence):
            index = start // pool.block_size
            (copy,) = pool.allocate(1)
            # The step takes over the reference to the source, until the copy is done.
            self._blocks_to_copy.append((table[index], copy))
            table[index] = copy
        num_blocks = pool.blocks_for(end)
        if num_blocks > len(table):
            table += pool.allocate(num_blocks - len(table))
        child_ids: tuple[int, ...] = ()
        if end == sequence.group.prompt_len:
            child_ids = tuple(child.seq_id for child in sequence.children)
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
