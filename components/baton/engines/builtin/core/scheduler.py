"""Decides which sequences hold blocks, and which tokens the next step computes."""

import itertools
from typing import Literal, NamedTuple

from baton.engines.builtin.core import fairness
from baton.engines.builtin.core.admission import Admission
from baton.engines.builtin.core.block_pool import BlockPool
from baton.engines.builtin.core.budget import StepBudget, short_step_tokens
from baton.engines.builtin.core.fairness import Places
from baton.engines.builtin.core.host_cache import HostCache
from baton.engines.builtin.core.pause_limit import PauseLimit
from baton.engines.builtin.core.prefix_cache import PrefixCache
from baton.engines.builtin.core.queues import Queues
from baton.engines.builtin.core.sequence import Sequence, SequenceGroup
from baton.engines.builtin.core.speculation import Speculator, count_accepted
from baton.engines.builtin.core.step import (
    ModelOutput,
    SampledToken,
    ScheduledSequence,
    SchedulerOutput,
)
from baton.engines.builtin.core.step_builder import StepBuilder, num_new_blocks

NewTokens = dict[SequenceGroup, dict[Sequence, list[SampledToken]]]
_Drafts = dict[Sequence, list[int]]


class _Ready(NamedTuple):
    """Each request's first sequence, which has one new token or more, and its further choices."""

    streams: list[Sequence]
    prompts: list[Sequence]
    choices: list[Sequence]
    recomputing: list[Sequence]


class Scheduler:
    """A step takes a token of each request that streams, then prompts, then further choices.

    `fairness` has the order within each. It may schedule one step ahead.
    """

    def __init__(
        self,
        pool: BlockPool,
        max_batch_size: int,
        max_num_tokens: int,
        prefix_caching: bool = True,
        short_step_tokens: int | None = None,
        speculator: Speculator | None = None,
        host_cache: HostCache | None = None,
        pause_limit: PauseLimit | None = None,
    ) -> None:
        """With `short_step_tokens`, steps are that small while streams run and few prompts wait."""
        self.pool = pool
        self.host_cache = host_cache
        self.pause_limit = pause_limit
        self.speculator = speculator
        self._max_batch_size = min(max_batch_size, max_num_tokens)
        self._cache = PrefixCache(pool, prefix_caching, host_cache)
        self._queues = queues = Queues(self._max_batch_size, self._cache.count_uncached)
        self._admission = Admission(pool, self._cache, queues, self.mark_computed, self.requeue)
        self.kv_sources = self._cache.sources
        self.sequences: dict[int, Sequence] = {}  # by id, until finished and in no step
        self.waiting, self.deferred = queues.waiting, queues.deferred
        self.loading, self.running = queues.loading, queues.running
        self.preemptions = 0
        self.drafted_tokens: dict[Literal["accepted", "rejected"], int] = {
            "accepted": 0,
            "rejected": 0,
        }
        # The latest call of `schedule` admitted these, or found that they lack their embeddings.
        self.admitted = self._admission.admitted
        self.needing_encoder = self._admission.needing_encoder
        self._max_num_tokens = max_num_tokens
        self._short_step_tokens = short_step_tokens
        self._arrivals = itertools.count()
        self._steps_in_flight = 0
        self._is_verifying = False  # if so, no one knows yet where its sequences will go on

    def add(self, group: SequenceGroup) -> None:
        sequences = group.unfinished
        self.sequences |= {sequence.seq_id: sequence for sequence in sequences}
        group.arrival = next(self._arrivals)
        sequences[0].children = sequences[1:]
        self._queues.move(sequences[0], "waiting")

    def schedule(self, num_reserved: int = 0) -> SchedulerOutput | None:
        """The next step, or None if nothing can run until a step ends or something arrives.

        `num_reserved` places in the batch, with one token each, are left for sequences that the
        caller has taken out of `running`.
        """
        self.admitted.clear()
        self.needing_encoder.clear()
        return None if self._is_verifying else self._schedule(num_reserved)

    def update_from_output(self, step: SchedulerOutput, output: ModelOutput) -> NewTokens:
        """Note that a step's KV cache is written. Return the tokens that the caller must append."""
        self._steps_in_flight -= 1
        self._is_verifying = False
        self.pool.release([source for source, _ in step.blocks_to_copy])
        new_tokens: NewTokens = {}
        for scheduled in step.sequences:
            sequence = self.sequences[scheduled.seq_id]
            sequence.steps_in_flight -= 1
            if sequence.status == "finished":
                self._release_blocks(sequence)
                continue
            if scheduled.num_drafts:
                drawn = self._keep_accepted(sequence, scheduled, output[scheduled.seq_id])
                new_tokens.setdefault(sequence.group, {})[sequence] = drawn
                continue
            self.mark_computed(sequence, scheduled.end)
            num_scored = len(scheduled.scored_ids)
            if num_scored and (failed := _record_scores(sequence.group, scheduled, output)):
                new_tokens[sequence.group] = {sequence: [failed]}
                continue
            if not scheduled.num_logits:
                continue
            first_position = scheduled.end - scheduled.num_logits + 1
            for seq_id in (scheduled.seq_id, *scheduled.child_ids):
                choice = self.sequences[seq_id]
                # If an earlier step gave several tokens, this one may repeat some of them.
                num_known = len(choice.token_ids) - first_position
                if choice is sequence:
                    num_known += num_scored
                new_tokens.setdefault(choice.group, {})[choice] = output[seq_id][num_known:]
        return new_tokens

    def mark_computed(self, sequence: Sequence, num_tokens: int) -> None:
        """Its blocks now hold that many tokens. The full ones enter the prefix cache."""
        sequence.num_computed_tokens = num_tokens
        sequence.num_scheduled_tokens = max(sequence.num_scheduled_tokens, num_tokens)
        self._cache.add_full_blocks(sequence)
        if sequence.children and num_tokens >= sequence.group.prompt_len:
            self._fork(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Take a sequence's blocks away. It keeps its place in line, and is computed again."""
        self._release_blocks(sequence)
        sequence.num_scheduled_tokens = 0
        self._queues.move(sequence, "waiting")

    def finish(self, sequence: Sequence) -> None:
        if sequence.status == "running":
            self._cache.add_full_blocks(sequence)  # those that its last drafts filled
        if sequence.status != "finished":
            self._queues.move(sequence, "finished")
            self._release_blocks(sequence)

    def unschedulable(self, num_lost_blocks: int) -> SequenceGroup | None:
        """A group at the head of the queue that cannot fit with that many blocks out of reach."""
        if self.waiting and num_lost_blocks:
            for sequence in (self.waiting[0], self._queues.oldest_waiting):
                num_blocks = self.pool.blocks_for(len(sequence.token_ids))
                if num_blocks + num_lost_blocks > self.pool.num_blocks:
                    return sequence.group
        return None

    @property
    def blocked_by_leases(self) -> bool:
        """Whether the first waiting sequence can be admitted only when a lease ends."""
        if not self.waiting or self.running or self.loading or self._steps_in_flight:
            return False
        return not self.needing_encoder and self.pool.counts()["leased"] > 0

    def _schedule(self, num_reserved: int) -> SchedulerOutput | None:
        if (ready := self._preempt_until_fit(num_reserved)) is None:
            return None
        streams, prompts, choices, recomputing = ready
        budget = self._budget(ready)
        budget.spend_decodes(len(streams) + num_reserved, _context(streams))
        has_prompts = bool(prompts or self.waiting)
        paid = self._pay_for_choices(choices, budget, has_prompts)
        drafts = self._plan_drafts(streams + paid, budget)
        if drafts and self._steps_in_flight:
            return None  # a draft has to follow on from the tokens that are still being drawn
        max_sequences = self._max_batch_size - num_reserved
        builder = StepBuilder(self.pool, self._queues, self._admission, budget, max_sequences)
        builder.add_decodes(streams)
        if has_prompts:
            builder.add_prompts(prompts, self._places(num_reserved), later=choices + recomputing)
        unpaid = list(itertools.filterfalse(set(paid).__contains__, choices))
        builder.add_decodes(paid + _as_many_as_fit(unpaid, budget))
        builder.add_recomputing(recomputing)
        if self._queues.is_turn_of_deferred:
            builder.add_deferred(self._places(num_reserved))
        builder.add_drafts(drafts)
        step = builder.build()
        if self.waiting and budget.has_room and self._preempt_overdue() and not step.sequences:
            return self._schedule(num_reserved)
        if not step.sequences:
            return None
        self._is_verifying = bool(drafts) and any(each.num_drafts for each in step.sequences)
        self._steps_in_flight += 1
        return step

    def _budget(self, ready: _Ready) -> StepBudget:
        tokens, unit = self._max_num_tokens, self._short_step_tokens
        has_more_than_streams = any(ready[1:]) or self.waiting or self.deferred or self.speculator
        if not has_more_than_streams or (unit is None and self.pause_limit is None):
            return StepBudget(tokens)
        num_streams = len(ready.streams) + len(ready.choices)
        num_streams += sum(each.needs_mask or _is_forking(each) for each in self.running)
        if self.pause_limit is not None:
            return self.pause_limit.budget(tokens, has_streams=num_streams > 0)
        if unit is not None and num_streams:
            unscheduled = itertools.chain(*ready, self.waiting)
            tokens = min(tokens, short_step_tokens(unit, num_streams, unscheduled))
        return StepBudget(tokens)

    def _pay_for_choices(
        self, choices: list[Sequence], budget: StepBudget, has_prompts: bool
    ) -> list[Sequence]:
        """Those that go before prompts. The others get what the prompts leave."""
        if not has_prompts:
            return _as_many_as_fit(choices, budget)
        narrow = [seq for seq in choices if not fairness.is_wide(seq.group, self._max_batch_size)]
        with budget.half_withheld():
            return _as_many_as_fit(narrow, budget)

    def _places(self, num_reserved: int) -> Places:
        return Places(self._max_batch_size, self.running + self.loading, num_reserved)

    def _plan_drafts(self, streams: list[Sequence], budget: StepBudget) -> _Drafts:
        """They leave prompts at least half of the budget that the streams do."""
        if self.speculator is None:
            return {}
        longest = max((sequence.num_scheduled_tokens for sequence in streams), default=0)
        drafts = self.speculator.plan(streams, budget.spare_decodes(longest) // 2)
        for sequence, draft_ids in drafts.items():
            budget.spend_decodes(len(draft_ids), len(draft_ids) * sequence.num_scheduled_tokens)
        return drafts

    def _keep_accepted(
        self, sequence: Sequence, scheduled: ScheduledSequence, sampled: list[SampledToken]
    ) -> list[SampledToken]:
        """Return the tokens that count, and give back the blocks of the others."""
        num_accepted = count_accepted(scheduled.draft_ids, sampled)
        self.drafted_tokens["accepted"] += num_accepted
        self.drafted_tokens["rejected"] += scheduled.num_drafts - num_accepted
        self.mark_computed(sequence, scheduled.start + 1 + num_accepted)
        num_blocks = self.pool.blocks_for(sequence.num_computed_tokens)
        self.pool.release(sequence.block_table[num_blocks:])
        del sequence.block_table[num_blocks:]
        return sampled[: num_accepted + 1]

    def _preempt_until_fit(self, num_reserved: int) -> _Ready | None:
        """The running sequences that the next step can take, or None if it waits for the last."""
        while True:
            leads, others = fairness.leads_and_others(s for s in self.running if not s.needs_mask)
            num_places = self._max_batch_size
            ready = _Ready(
                *_decodes_and_chunks(leads[:num_places]),
                *_decodes_and_chunks(others[: max(num_places - len(leads), 0)]),
            )
            sequences = list(itertools.chain(*ready))
            if any(seq.input_pending and seq.group.needs_output_ids for seq in sequences):
                return None
            num_blocks = sum(num_new_blocks(self.pool, sequence) for sequence in sequences)
            victim = None
            if num_blocks <= self.pool.num_available:
                if others and self.waiting:
                    victim = self._choice_in_the_way(ready, others, num_blocks, num_reserved)
                if victim is None:
                    return ready
            if self._steps_in_flight:
                return None  # a victim's blocks could not be reused before that step ends
            if not self._preempt_overdue():
                victim = victim or fairness.next_victim(self.running, num_places)
                self.preemptions += 1
                victim.group.times_preempted += 1
                self.requeue(victim)

    def _choice_in_the_way(
        self, ready: _Ready, further: list[Sequence], num_promised: int, num_reserved: int
    ) -> Sequence | None:
        """One of a wide request, if the next in line lacks only blocks that such choices hold."""
        order = fairness.prompt_order(ready.prompts, self.waiting)
        waiting = (each for each in order if each.status == "waiting")
        in_line = itertools.filterfalse(self._queues.is_behind_deferred, waiting)
        if (newcomer := self._queues.due or next(in_line, None)) is None:
            return None
        yielding = fairness.yielding_choices(further, newcomer.group, self._max_batch_size)
        if not yielding or not (places := self._places(num_reserved)).has_room_for(newcomer):
            return None
        # Each also counts for a spare block, and may be about to take one.
        size = self.pool.block_size
        num_freed = sum(len(s.block_table) - s.group.prompt_len // size + 2 for s in yielding)
        num_missing = self._admission.num_missing_blocks(newcomer, places, num_promised)
        return yielding[-1] if 0 < num_missing <= num_freed else None

    def _preempt_overdue(self) -> bool:
        """Preempt the sequences that a slow guide holds up. Return whether there were any."""
        overdue = [seq for seq in self.running if seq.group.masks_overdue and seq.needs_mask]
        for sequence in overdue:
            self.preemptions += 1
            self._queues.move(sequence, "waiting_for_mask")
            self._release_blocks(sequence)
        return bool(overdue)

    def _fork(self, parent: Sequence) -> None:
        length = parent.group.prompt_len
        for child in parent.children:
            child.block_table = self.pool.hold(parent.block_table[: self.pool.blocks_for(length)])
            child.num_cached_blocks = length // self.pool.block_size
            child.share_block_hashes(parent, child.num_cached_blocks)
            child.num_computed_tokens = child.num_scheduled_tokens = length
            self._queues.move(child, "running")
        parent.children = []

    def _release_blocks(self, sequence: Sequence) -> None:
        # NIXL is not ordered with the device's queue, so a block in flight must not be reused.
        if sequence.steps_in_flight:
            return
        self.pool.release(sequence.block_table)
        sequence.block_table = []
        if sequence.status == "finished":
            self.sequences.pop(sequence.seq_id, None)


def _decodes_and_chunks(sequences: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
    """Those that a step can take, with one new token and with more."""
    decodes: list[Sequence] = []
    chunks: list[Sequence] = []
    for sequence in filter(_can_schedule, sequences):
        (decodes if sequence.num_new_tokens == 1 else chunks).append(sequence)
    return decodes, chunks


def _context(sequences: list[Sequence]) -> int:
    return sum(sequence.num_scheduled_tokens for sequence in sequences)


def _as_many_as_fit(choices: list[Sequence], budget: StepBudget) -> list[Sequence]:
    if choices:
        choices = choices[: budget.spare_decodes(_context(choices) // len(choices))]
        budget.spend_decodes(len(choices), _context(choices))
    return choices


def _record_scores(
    group: SequenceGroup, scheduled: ScheduledSequence, output: ModelOutput
) -> SampledToken | None:
    """Keep a step's prompt logprobs, or return the first token that has none."""
    logprobs = []
    for token in output[scheduled.seq_id][: len(scheduled.scored_ids)]:
        if token.failure is not None:
            return token
        assert token.logprobs is not None
        logprobs.append(token.logprobs)
    # After a preemption, a step may compute positions again that were scored before.
    group.prompt_logprobs[scheduled.start : scheduled.start + len(logprobs)] = logprobs
    return None


def _is_forking(sequence: Sequence) -> bool:
    """Whether a step in flight ends the prompt that its children are to share."""
    if not sequence.children or not sequence.steps_in_flight:
        return False
    return sequence.num_scheduled_tokens >= sequence.group.prompt_len


def _can_schedule(sequence: Sequence) -> bool:
    """False while a step in flight samples its last token, or computes the prompt to be shared."""
    group = sequence.group
    if _is_forking(sequence):
        return False
    return sequence.num_scheduled_tokens + 1 - group.prompt_len < group.max_tokens
