"""Which sequences hold blocks, and which tokens the next step computes. It holds no tensor."""

from collections import deque
from collections.abc import MutableSequence

from baton.engines.builtin.core.block_pool import BlockPool
from baton.engines.builtin.core.sequence import Sequence, SequenceGroup, SequenceState
from baton.engines.builtin.core.step import Chunk, Step


class Scheduler:
    """First come, first served; the youngest is preempted. It may run one step ahead."""

    def __init__(
        self, pool: BlockPool, max_batch_size: int, max_num_tokens: int, prefix_caching: bool = True
    ) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.transferring: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.admitted: list[SequenceGroup] = []  # by the latest call of `schedule`
        self.parked: list[SequenceGroup] = []  # by that call, until they have their embeddings
        self._max_batch_size = min(max_batch_size, max_num_tokens)
        self._max_num_tokens = max_num_tokens
        self._prefix_caching = prefix_caching
        self._steps_in_flight = 0

    def add(self, group: SequenceGroup) -> None:
        leader, *followers = group.unfinished
        leader.followers = followers
        leader.state = "waiting"
        self.waiting.append(leader)

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run before a step lands or something arrives."""
        self.admitted.clear()
        self.parked.clear()
        return self._schedule()

    def _schedule(self) -> Step | None:
        ready = self._make_room()
        if ready is None:
            return None
        step, budget = Step(), self._max_num_tokens
        for sequence in sorted(ready, key=lambda sequence: sequence.tokens_due > 1):
            if budget:
                budget -= self._add_chunk(step, sequence, budget)
        seats = self._taken_seats()
        while self.waiting and (admitted := self._admit(seats, budget)):
            seats += admitted.seats
            self.admitted.append(admitted.group)
            if admitted.state == "running" and not admitted.awaits_mask:
                budget -= self._add_chunk(step, admitted, budget)
        blocked = bool(self.waiting) and budget > 0
        if blocked and self._park_overdue() and not step.chunks:
            return self._schedule()
        return self._sealed(step) if step.chunks else None

    def land(self, step: Step) -> None:
        """Note that a step's KV cache is written. Its tokens are appended after this."""
        self._steps_in_flight -= 1
        self.pool.release([source for source, _ in step.copies])
        for chunk in step.chunks:
            sequence = chunk.sequence
            sequence.steps_in_flight -= 1
            if sequence.state == "retired":
                self._release_blocks(sequence)
            else:
                self._advance(sequence, chunk.end)

    def transferred(self, sequence: Sequence) -> None:
        self._move(sequence, "running")
        sequence.launched = sequence.group.prompt_len
        self._advance(sequence, sequence.launched)

    def requeue(self, sequence: Sequence) -> None:
        """Take a sequence's blocks away. It is next in line, to compute its tokens again."""
        self._move(sequence, "waiting")
        self._release_blocks(sequence)

    def unpark(self, group: SequenceGroup) -> None:
        for sequence in group.sequences:
            if sequence.state == "parked":
                self.requeue(sequence)

    def retire(self, sequence: Sequence) -> None:
        if sequence.state != "retired":
            self._move(sequence, "retired")
            self._release_blocks(sequence)

    def hopeless(self, lost_blocks: int) -> SequenceGroup | None:
        """The first waiting group, if it cannot fit while that many blocks stay out of reach."""
        if self.waiting and lost_blocks:
            sequence = self.waiting[0]
            if self.pool.blocks_for(len(sequence.token_ids)) + lost_blocks > self.pool.num_blocks:
                return sequence.group
        return None

    @property
    def starved(self) -> bool:
        """Whether the first waiting sequence can be admitted only when a lease ends."""
        if not self.waiting or self.running or self.transferring or self._steps_in_flight:
            return False
        return not self.parked and self.pool.counts()["leased"] > 0

    def _taken_seats(self) -> int:
        """The choices of a group that wait for their masks share one seat."""
        held_back = {sequence.group for sequence in self.running if sequence.awaits_mask}
        residents = self.running + self.transferring
        return len(held_back) + sum(seq.seats for seq in residents if not seq.awaits_mask)

    def _make_room(self) -> list[Sequence] | None:
        """The running sequences that the next step takes, after preempting until they fit."""
        while True:
            seated = [sequence for sequence in self.running if not sequence.awaits_mask]
            ready = list(filter(_can_go_on, seated[: self._max_batch_size]))
            if any(each.awaits_token and each.group.reads_history for each in ready):
                return None
            if sum(map(self._needs_block, ready)) <= self.pool.available:
                return ready
            if self._steps_in_flight:
                return None  # a victim's blocks could not be reused before that step lands
            if not self._park_overdue():
                self.preemptions += 1
                self.requeue(self.running[-1])

    def _park_overdue(self) -> bool:
        """Take the seats and blocks of the sequences that a slow guide holds up, if any."""
        overdue = [seq for seq in self.running if seq.group.masks_overdue and seq.awaits_mask]
        for sequence in overdue:
            self.preemptions += 1
            self._move(sequence, "parked")
            self._release_blocks(sequence)
        return bool(overdue)

    def _needs_block(self, sequence: Sequence) -> bool:
        index = sequence.launched // self.pool.block_size
        return index == len(sequence.blocks) or not self.pool.is_writable(sequence.blocks[index])

    def _add_chunk(self, step: Step, sequence: Sequence, budget: int) -> int:
        if self._needs_block(sequence):
            (block,) = self.pool.allocate(1)
            if sequence.launched % self.pool.block_size:
                # Choices share their prompt's last block until they write. The step now holds it.
                step.copies.append((sequence.blocks.pop(), block))
            sequence.blocks.append(block)
        fed_from = sequence.draw_row if sequence.awaits_token else None
        start, count = sequence.launched, min(sequence.tokens_due, budget)
        draws: tuple[Sequence, ...] = ()
        if count == sequence.tokens_due:
            at_first_token = start + count == sequence.group.prompt_len
            draws = (sequence, *sequence.followers) if at_first_token else (sequence,)
        step.chunks.append(Chunk(sequence, start, start + count, draws, fed_from))
        sequence.launched += count
        sequence.steps_in_flight += 1
        return count

    def _sealed(self, step: Step) -> Step:
        step.chunks.sort(key=lambda chunk: chunk.end - chunk.start > 1)
        for row, sequence in enumerate(each for chunk in step.chunks for each in chunk.draws):
            sequence.draw_row = row
        self._steps_in_flight += 1
        return step

    def _admit(self, seats: int, budget: int) -> Sequence | None:
        """Give the first waiting sequence blocks for all its tokens, if everything fits."""
        sequence, pool = self.waiting[0], self.pool
        group, length = sequence.group, len(sequence.token_ids)
        if seats >= self._max_batch_size:
            return None
        if group.lease is None and not budget:
            return None
        # The last token is always computed: its output is the next token's distribution.
        reusable = (length - 1) // pool.block_size if self._caches(group) else 0
        prefix = pool.find_prefix(sequence.digests(0, reusable, pool.block_size))
        computes_image = group.lease is None and len(prefix) * pool.block_size < group.images_end
        if (
            computes_image and not group.embeddings
        ):  # it had counted on a pull, or has been preempted since
            self._move(sequence, "parked")
            self.parked.append(group)
            return None
        fresh = pool.blocks_for(length) - len(prefix)
        # One spare block for each resident, or admission would soon be undone by preemption.
        spare = 0 if group.request.phase == "prefill" else seats
        if fresh + spare > pool.available_beside(prefix):
            return None
        sequence.blocks = pool.hold(prefix) + pool.allocate(fresh)
        sequence.stored_blocks = len(prefix)
        sequence.computed = sequence.launched = len(prefix) * pool.block_size
        if group.found_tokens is None:
            group.found_tokens = sequence.computed
        self._move(sequence, "running" if group.lease is None else "transferring")
        return sequence

    def _advance(self, sequence: Sequence, computed: int) -> None:
        sequence.computed = computed
        group, size = sequence.group, self.pool.block_size
        start, end = sequence.stored_blocks, computed // size
        if start < end and self._caches(group):
            self.pool.store(
                sequence.blocks[start:end],
                sequence.digests(start, end, size),
                sequence.token_ids[start * size : end * size],
                sequence.digests(start - 1, start, size)[0] if start else None,
                group.request.cache_salt,
                # The router sees prompts unexpanded, so it could only misread what follows.
                max(group.images[0].start // size - start, 0) if group.images else None,
            )
            sequence.stored_blocks = end
        if sequence.followers and computed >= group.prompt_len:
            self._fork(sequence)

    def _fork(self, leader: Sequence) -> None:
        length = leader.group.prompt_len
        for follower in leader.followers:
            follower.blocks = self.pool.hold(leader.blocks[: self.pool.blocks_for(length)])
            follower.stored_blocks = length // self.pool.block_size
            follower.share_digests(leader, follower.stored_blocks)
            follower.computed = follower.launched = length
            self._move(follower, "running")
        leader.followers = []

    def _caches(self, group: SequenceGroup) -> bool:
        return self._prefix_caching and not group.request.probe

    def _move(self, sequence: Sequence, state: SequenceState) -> None:
        queues: dict[SequenceState, MutableSequence[Sequence]] = {
            "waiting": self.waiting,
            "transferring": self.transferring,
            "running": self.running,
        }
        if sequence.state in queues:
            queues[sequence.state].remove(sequence)
        if state == "waiting":
            self.waiting.appendleft(sequence)
        elif state in queues:
            queues[state].append(sequence)
        sequence.state = state

    def _release_blocks(self, sequence: Sequence) -> None:
        # NIXL is not ordered with the device's queue, so a block in flight must not be reused.
        if not sequence.steps_in_flight:
            self.pool.release(sequence.blocks)
            sequence.blocks = []


def _can_go_on(sequence: Sequence) -> bool:
    """False while a step in flight draws its last token, or computes the prompt it must share."""
    group = sequence.group
    if sequence.followers and sequence.launched >= group.prompt_len:
        return False
    return sequence.launched + 1 - group.prompt_len < group.output_limit
