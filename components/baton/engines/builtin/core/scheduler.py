"""Decides which sequences hold blocks, and which tokens the next step computes."""

from collections import deque
from collections.abc import MutableSequence
from functools import partial
from typing import Literal

from msgspec.structs import replace

from baton.arithmetic import ceil_div
from baton.engines.builtin.core.block_pool import BlockPool
from baton.engines.builtin.core.kv_source import KVSource
from baton.engines.builtin.core.sequence import Sequence, SequenceGroup, SequenceStatus
from baton.engines.builtin.core.speculation import Speculator, count_accepted
from baton.engines.builtin.core.step import (
    ModelOutput,
    SampledToken,
    ScheduledSequence,
    SchedulerOutput,
)

NewTokens = dict[SequenceGroup, dict[Sequence, list[SampledToken]]]

_BACKLOG_STEPS = 32  # a step beside streams takes at least this part of the tokens that wait
_TOKENS_PER_STREAM = 12  # each further step reads every stream's KV cache again


class Scheduler:
    """First come, first served, and the youngest is preempted. It may schedule one step ahead."""

    def __init__(
        self,
        pool: BlockPool,
        max_batch_size: int,
        max_num_tokens: int,
        prefix_caching: bool = True,
        short_step_tokens: int | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        """With `short_step_tokens`, steps are that small while streams run and few prompts wait."""
        self.pool = pool
        self.kv_sources: list[KVSource] = []  # the first that matches a sequence loads it
        self.sequences: dict[int, Sequence] = {}  # by id, until finished and in no step
        self.waiting: deque[Sequence] = deque()
        self.loading: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.speculator = speculator
        self.drafted_tokens: dict[Literal["accepted", "rejected"], int] = {
            "accepted": 0,
            "rejected": 0,
        }
        # The latest call of `schedule` admitted these, or found that they lack their embeddings.
        self.admitted: list[SequenceGroup] = []
        self.needing_encoder: list[SequenceGroup] = []
        self._max_batch_size = min(max_batch_size, max_num_tokens)
        self._max_num_tokens = max_num_tokens
        self._short_step_tokens = short_step_tokens
        self._prefix_caching = prefix_caching
        self._steps_in_flight = 0
        self._is_verifying = False  # if so, no one knows yet where its sequences will go on
        self._queues: dict[SequenceStatus, MutableSequence[Sequence]] = {
            "waiting": self.waiting,
            "loading": self.loading,
            "running": self.running,
        }

    def add(self, group: SequenceGroup) -> None:
        sequences = group.unfinished
        self.sequences |= {sequence.seq_id: sequence for sequence in sequences}
        parent = sequences[0]
        parent.children = sequences[1:]
        parent.status = "waiting"
        self.waiting.append(parent)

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
        self._cache_full_blocks(sequence)
        if sequence.children and num_tokens >= sequence.group.prompt_len:
            self._fork(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Take a sequence's blocks away. It is next in line, to compute its tokens again."""
        self._set_status(sequence, "waiting")
        self._release_blocks(sequence)

    def finish(self, sequence: Sequence) -> None:
        if sequence.status == "running":
            self._cache_full_blocks(sequence)  # those that its last drafts filled
        if sequence.status != "finished":
            self._set_status(sequence, "finished")
            self._release_blocks(sequence)

    def unschedulable(self, num_lost_blocks: int) -> SequenceGroup | None:
        """The first waiting group, if it cannot fit while that many blocks are out of reach."""
        if self.waiting and num_lost_blocks:
            sequence = self.waiting[0]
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
        ready = self._preempt_until_fit()
        if ready is None:
            return None
        step, budget = SchedulerOutput(), self._token_budget(ready) - num_reserved
        drafts = self._plan_drafts(ready, budget)
        if drafts and self._steps_in_flight:
            return None  # a draft has to follow on from the tokens that are still being drawn
        budget -= sum(map(len, drafts.values()))
        for sequence in sorted(ready, key=lambda sequence: sequence.num_new_tokens > 1):
            if budget:
                budget -= self._add_to_step(step, sequence, budget)
        num_seqs = self._count_seqs() + num_reserved
        while self.waiting and (admitted := self._admit(num_seqs, budget)):
            num_seqs += admitted.num_seqs
            if admitted.status == "running" and not admitted.needs_mask:
                budget -= self._add_to_step(step, admitted, budget)
        lacks_room = bool(self.waiting) and budget > 0
        if lacks_room and self._preempt_overdue() and not step.sequences:
            return self._schedule(num_reserved)
        if not step.sequences:
            return None
        if drafts:
            self._add_drafts(step, drafts)
        step.sequences.sort(key=lambda scheduled: scheduled.is_prefill)
        self._steps_in_flight += 1
        return step

    def _plan_drafts(self, ready: list[Sequence], budget: int) -> dict[Sequence, list[int]]:
        """They leave prompts at least half of the budget that the streams do."""
        if self.speculator is None:
            return {}
        streams = [sequence for sequence in ready if sequence.num_new_tokens == 1]
        return self.speculator.plan(streams, max(budget - len(streams), 0) // 2)

    def _add_drafts(self, step: SchedulerOutput, drafts: dict[Sequence, list[int]]) -> None:
        """They take only the blocks that are left, so they never cause a preemption."""
        pool = self.pool
        for index, scheduled in enumerate(step.sequences):
            sequence = self.sequences[scheduled.seq_id]
            table = sequence.block_table
            room = (len(table) + pool.num_available) * pool.block_size - scheduled.end
            if draft_ids := drafts.get(sequence, [])[:room]:
                table += pool.allocate(pool.blocks_for(scheduled.end + len(draft_ids)) - len(table))
                step.sequences[index] = replace(
                    scheduled,
                    token_ids=scheduled.token_ids + draft_ids,
                    block_table=list(table),
                    num_logits=1 + len(draft_ids),
                    num_drafts=len(draft_ids),
                )
                self._is_verifying = True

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

    def _token_budget(self, ready: list[Sequence]) -> int:
        """Short steps spare streams a pause, and longer ones keep the queue from growing."""
        short = self._short_step_tokens
        if short is None:
            return self._max_num_tokens
        num_streams = sum(sequence.num_new_tokens == 1 for sequence in ready)
        num_streams += sum(sequence.needs_mask for sequence in self.running)
        if not num_streams:
            return self._max_num_tokens
        backlog = sum(sequence.num_new_tokens for sequence in ready)
        backlog += sum(len(sequence.token_ids) for sequence in self.waiting)
        wanted = max(num_streams * _TOKENS_PER_STREAM, backlog // _BACKLOG_STEPS)
        return min(ceil_div(wanted, short) * short, self._max_num_tokens)

    def _count_seqs(self) -> int:
        """The places taken in the batch. A group's choices that wait for masks count as one."""
        masked_groups = {sequence.group for sequence in self.running if sequence.needs_mask}
        others = [sequence for sequence in self.running + self.loading if not sequence.needs_mask]
        return len(masked_groups) + sum(sequence.num_seqs for sequence in others)

    def _preempt_until_fit(self) -> list[Sequence] | None:
        """The running sequences that the next step takes, or None if it must wait for the last."""
        while True:
            batch = [sequence for sequence in self.running if not sequence.needs_mask]
            ready = list(filter(_can_schedule, batch[: self._max_batch_size]))
            if any(seq.input_pending and seq.group.needs_output_ids for seq in ready):
                return None
            if sum(map(self._num_new_blocks, ready)) <= self.pool.num_available:
                return ready
            if self._steps_in_flight:
                return None  # a victim's blocks could not be reused before that step ends
            if not self._preempt_overdue():
                self.preemptions += 1
                self.requeue(self.running[-1])

    def _preempt_overdue(self) -> bool:
        """Preempt the sequences that a slow guide holds up. Return whether there were any."""
        overdue = [seq for seq in self.running if seq.group.masks_overdue and seq.needs_mask]
        for sequence in overdue:
            self.preemptions += 1
            self._set_status(sequence, "waiting_for_mask")
            self._release_blocks(sequence)
        return bool(overdue)

    def _num_new_blocks(self, sequence: Sequence) -> int:
        end = sequence.num_scheduled_tokens + sequence.num_new_tokens
        num_missing = self.pool.blocks_for(end) - len(sequence.block_table)
        return num_missing + 1 if self._must_copy_on_write(sequence) else num_missing

    def _must_copy_on_write(self, sequence: Sequence) -> bool:
        """Choices share their prompt's last block until they write to it."""
        index, offset = divmod(sequence.num_scheduled_tokens, self.pool.block_size)
        return offset > 0 and not self.pool.is_writable(sequence.block_table[index])

    def _add_to_step(self, step: SchedulerOutput, sequence: Sequence, budget: int) -> int:
        """Return how many tokens of the budget it takes."""
        table, num_new_tokens = sequence.block_table, sequence.num_new_tokens
        start, count = sequence.num_scheduled_tokens, min(num_new_tokens, budget)
        end = start + count
        if self._must_copy_on_write(sequence):
            index = start // self.pool.block_size
            (copy,) = self.pool.allocate(1)
            # The step takes over the reference to the source, until the copy is done.
            step.blocks_to_copy.append((table[index], copy))
            table[index] = copy
        num_blocks = self.pool.blocks_for(end)
        if num_blocks > len(table):
            table += self.pool.allocate(num_blocks - len(table))
        child_ids: tuple[int, ...] = ()
        if end == sequence.group.prompt_len:
            child_ids = tuple(child.seq_id for child in sequence.children)
        step.sequences.append(
            ScheduledSequence(
                seq_id=sequence.seq_id,
                token_ids=[0] if sequence.input_pending else sequence.token_ids[start:end],
                start=start,
                block_table=table[:num_blocks],
                num_logits=1 if count == num_new_tokens else 0,
                child_ids=child_ids,
                input_pending=sequence.input_pending,
                scored_ids=sequence.group.scored_ids(start, end),
            )
        )
        sequence.num_scheduled_tokens = end
        sequence.steps_in_flight += 1
        return count

    def _admit(self, num_seqs: int, budget: int) -> Sequence | None:
        """Give the first waiting sequence blocks for all its tokens, if everything fits."""
        sequence, pool = self.waiting[0], self.pool
        group, length = sequence.group, len(sequence.token_ids)
        if num_seqs >= self._max_batch_size:
            return None
        # A position is computed if its logits are needed, as those of the last one always are.
        first_needed = len(group.prompt_logprobs) if group.needs_prompt_logits else length - 1
        num_reusable = first_needed // pool.block_size if self._uses_cache(group) else 0
        prefix = pool.find_prefix(sequence.block_hashes(0, num_reusable, pool.block_size))
        num_cached = len(prefix) * pool.block_size
        source, num_matched = self._match_source(sequence, num_cached)
        if source is None and not budget:
            return None
        if num_cached + num_matched < group.images_end and not group.embeddings:
            # It had counted on a KV source for its images, or has been preempted since.
            self._set_status(sequence, "waiting_for_encoder")
            self.needing_encoder.append(group)
            return None
        num_new_blocks = pool.blocks_for(length) - len(prefix)
        # Without a spare block for each running sequence, preemption would soon undo this.
        num_spare = 0 if group.request.phase == "prefill" else num_seqs
        if num_new_blocks + num_spare > pool.num_available_after_holding(prefix):
            return None
        sequence.block_table = pool.hold(prefix) + pool.allocate(num_new_blocks)
        sequence.num_cached_blocks = len(prefix)
        sequence.num_computed_tokens = sequence.num_scheduled_tokens = num_cached
        if group.local_cached_tokens is None:
            group.local_cached_tokens = num_cached
        self.admitted.append(group)
        if source is None:
            self._set_status(sequence, "running")
        else:
            self._set_status(sequence, "loading")
            end = num_cached + num_matched
            source.load(sequence, num_cached, end, partial(self._end_load, sequence, end))
        return sequence

    def _match_source(self, sequence: Sequence, start: int) -> tuple[KVSource | None, int]:
        if sequence.group.needs_prompt_logits:  # a source supplies KV cache, but no logits
            return None, 0
        for source in self.kv_sources:
            num_tokens = source.num_matched_tokens(sequence, start)
            if num_tokens is not None:
                return source, num_tokens
        return None, 0

    def _end_load(self, sequence: Sequence, end: int, succeeded: bool) -> None:
        if sequence.status == "finished":
            return
        if succeeded:
            self._set_status(sequence, "running")
            self.mark_computed(sequence, end)
        else:
            self.requeue(sequence)

    def _cache_full_blocks(self, sequence: Sequence) -> None:
        """Accepted drafts are computed before they are appended, so their blocks come later."""
        group, size = sequence.group, self.pool.block_size
        start = sequence.num_cached_blocks
        end = min(sequence.num_computed_tokens, len(sequence.token_ids)) // size
        if start >= end or not self._uses_cache(group):
            return
        num_published = None
        if group.images:
            # The router sees prompts unexpanded, so it would misread an image's blocks.
            num_published = max(group.images[0].start // size - start, 0)
        self.pool.cache_full_blocks(
            sequence.block_table[start:end],
            sequence.block_hashes(start, end, size),
            sequence.token_ids[start * size : end * size],
            sequence.block_hashes(start - 1, start, size)[0] if start else None,
            group.request.cache_salt,
            num_published,
        )
        sequence.num_cached_blocks = end

    def _fork(self, parent: Sequence) -> None:
        length = parent.group.prompt_len
        for child in parent.children:
            child.block_table = self.pool.hold(parent.block_table[: self.pool.blocks_for(length)])
            child.num_cached_blocks = length // self.pool.block_size
            child.share_block_hashes(parent, child.num_cached_blocks)
            child.num_computed_tokens = child.num_scheduled_tokens = length
            self._set_status(child, "running")
        parent.children = []

    def _uses_cache(self, group: SequenceGroup) -> bool:
        return self._prefix_caching and not group.request.probe

    def _set_status(self, sequence: Sequence, status: SequenceStatus) -> None:
        if sequence.status in self._queues:
            self._queues[sequence.status].remove(sequence)
        if status == "waiting":
            self.waiting.appendleft(sequence)
        elif status in self._queues:
            self._queues[status].append(sequence)
        sequence.status = status

    def _release_blocks(self, sequence: Sequence) -> None:
        # NIXL is not ordered with the device's queue, so a block in flight must not be reused.
        if sequence.steps_in_flight:
            return
        self.pool.release(sequence.block_table)
        sequence.block_table = []
        if sequence.status == "finished":
            self.sequences.pop(sequence.seq_id, None)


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


def _can_schedule(sequence: Sequence) -> bool:
    """False while a step in flight samples its last token, or computes the prompt to be shared."""
    group = sequence.group
    if sequence.children and sequence.num_scheduled_tokens >= group.prompt_len:
        return False
    return sequence.num_scheduled_tokens + 1 - group.prompt_len < group.max_tokens
