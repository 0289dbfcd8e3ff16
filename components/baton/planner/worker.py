"""A simulated worker: the real scheduler and pool, and steps that only take time."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from baton.balance.window import Counters, Role, WorkerSnapshot
from baton.contract import Lease, Peer
from baton.engines.builtin.core.block_pool import BlockPool
from baton.engines.builtin.core.sequence import Sequence, SequenceGroup
from baton.engines.builtin.core.step import Step
from baton.planner.clock import Clock
from baton.planner.fast_forward import CountingPool, LendingScheduler
from baton.planner.scenario import Scenario
from baton.planner.simulated_request import SimulatedRequest
from baton.planner.streams import Streams

_LEASE = Lease(Peer("simulated", b"", "VRAM", 0, 0), 0, 0, 0, ())


@dataclass(slots=True)
class Assignment:
    """A request's stay on one worker."""

    request: SimulatedRequest
    group: SequenceGroup
    prompt_done: Callable[[], None]  # computed here, or pulled
    ended: Callable[[list[int]], None]  # with the blocks that a prefill leaves leased


class _Run(NamedTuple):
    """Steps under way. With no `step` they are the streams' alone, each longer by `growth`."""

    began: float
    steps: int
    first: float
    growth: float
    step: Step | None

    def seconds(self, steps: int) -> float:
        return steps * (self.first + self.growth * (steps - 1) / 2)


class SimulatedWorker:
    def __init__(self, name: str, scenario: Scenario, max_num_tokens: int, clock: Clock) -> None:
        self.name = name
        self._scenario = scenario
        self._times = scenario.profile.times
        self._clock = clock
        kind = BlockPool if scenario.prefix_caching or scenario.exact else CountingPool
        self.pool = kind(scenario.num_kv_blocks, scenario.profile.engine.layout.block_size)
        self.scheduler = LendingScheduler(
            self.pool, scenario.max_batch_size, max_num_tokens, scenario.prefix_caching
        )
        self._streams = Streams(self.scheduler, self._note_returned)
        self._assignments: dict[SequenceGroup, Assignment] = {}
        self._run: _Run | None = None
        self._link_free_at = 0.0
        self._first_tokens = self._gaps = 0
        self._first_token_seconds = self._gap_seconds = self._busy_seconds = 0.0

    def submit(self, assignment: Assignment) -> None:
        group = assignment.group
        if group.request.phase == "decode":
            group.lease = _LEASE
            group.append(group.sequences[0], 0, None)  # the first token comes with the ticket
        self._assignments[group] = assignment
        self.scheduler.add(group)
        self._wake()

    def end_lease(self, blocks: list[int]) -> None:
        self.pool.release(blocks, leased=True)
        if self.scheduler.waiting:
            self._wake()

    def snapshot(self, role: Role) -> WorkerSnapshot:
        """What its metrics would show now."""
        self._catch_up()
        firsts = self._first_tokens, self._first_token_seconds
        counters = Counters(*firsts, self._gaps, self._gap_seconds, self._busy_seconds)
        waiting, blocks = len(self.scheduler.waiting), self.pool.counts()
        shares = (blocks["active"] / self.pool.num_blocks, blocks["leased"] / self.pool.num_blocks)
        return WorkerSnapshot(
            self.name, role, counters, waiting, len(self._assignments) - waiting, *shares
        )

    def _wake(self) -> None:
        if self._run is None:
            self._begin()
        else:
            self._catch_up()

    def _begin(self) -> None:
        scheduler, streams, step = self.scheduler, self._streams, None
        if scheduler.lent:
            streams.make_room()
        if scheduler.waiting or scheduler.running:
            step = scheduler.schedule()
            for group in scheduler.admitted:
                if group.lease is not None:
                    self._pull(group.sequences[0])
        now, count, cached = self._clock.now, scheduler.lent, streams.cached_tokens
        if step is not None:
            singles = [chunk.start for chunk in step.chunks if chunk.end - chunk.start == 1]
            chunks = [(chunk.start, chunk.end) for chunk in step.chunks[len(singles) :]]
            seconds = self._times.step(count + len(singles), cached + sum(singles), chunks)
            self._start(_Run(now, 1, seconds, 0, step))
        elif count:
            first, growth = self._times.decode(count, cached), self._times.per_cached_token * count
            self._start(_Run(now, streams.calm_steps(), first, growth, None))
        elif scheduler.starved:
            self._give_up_pulls()

    def _give_up_pulls(self) -> None:
        """As the engine does when its own leases, from before a move, leave no room for them."""
        for group in (
            each.group for each in self.scheduler.waiting if each.group.lease is not None
        ):
            group.lease = None
            self._clock.at(self._clock.now, self._assignments[group].prompt_done)

    def _start(self, run: _Run) -> None:
        self._run = run
        self._clock.at(run.began + run.seconds(run.steps), self._land, run)

    def _catch_up(self) -> None:
        """End a run of steps with the one under way, so that the scheduler gets its turn."""
        if (run := self._run) is None or run.steps == 1:
            return
        elapsed = self._clock.now - run.began
        if done := bisect.bisect_right(range(1, run.steps), elapsed, key=run.seconds):
            self._streams.allocate(1, done + 1)
            self._advance(run, done)
        self._start(_Run(run.began + run.seconds(done), 1, run.first + run.growth * done, 0, None))

    def _advance(self, run: _Run, steps: int) -> None:
        seconds, count = run.seconds(steps), self.scheduler.lent
        self._busy_seconds += seconds
        self._gaps += steps * count
        self._gap_seconds += seconds * count
        self._streams.advance(steps, run.first + run.growth * (steps - 1))

    def _land(self, run: _Run) -> None:
        if run is not self._run:
            return
        if run.steps > 1:
            self._streams.allocate(1, run.steps)
        self._advance(run, run.steps)
        for sequence in self._streams.take_ended():
            self._end(sequence)
        if run.step is not None:
            self.scheduler.land(run.step)
            drawn = [chunk.sequence for chunk in run.step.chunks if chunk.draws]
            for sequence in drawn:
                self._draw(sequence)
            if not self._scenario.exact:
                self._streams.borrow(drawn)
        self.pool.take_events()
        self._run = None
        self._begin()

    def _draw(self, sequence: Sequence) -> None:
        group, now = sequence.group, self._clock.now
        assignment = self._assignments[group]
        if assignment.request.tokens:
            self._gaps += 1
            self._gap_seconds += now - assignment.request.last_at
        else:
            self._first_tokens += 1
            self._first_token_seconds += now - assignment.request.due
            assignment.request.cached_tokens = group.cached_tokens
            assignment.prompt_done()
        if group.request.phase == "prefill":
            self.pool.lease(sequence.blocks)
            self._end(sequence)
            return
        group.append(sequence, 0, None)
        assignment.request.receive(now)
        if sequence.finish is not None:
            self._end(sequence)

    def _note_returned(self, sequence: Sequence, tokens: int, longest_step: float) -> None:
        self._assignments[sequence.group].request.receive(self._clock.now, tokens, longest_step)

    def _end(self, sequence: Sequence) -> None:
        blocks = sequence.blocks
        self.scheduler.retire(sequence)
        sequence.group.sequences.clear()  # or its tokens would stay until the next garbage collection
        self._assignments.pop(sequence.group).ended(blocks)

    def _pull(self, sequence: Sequence) -> None:
        """One pull at a time, of the blocks that the prefix cache lacks."""
        blocks = self.pool.blocks_for(sequence.group.prompt_len) - sequence.stored_blocks
        size = blocks * self.pool.block_size * self._scenario.profile.kv_bytes_per_token
        seconds = size / self._scenario.link_bytes_per_second
        self._link_free_at = max(self._link_free_at, self._clock.now) + seconds
        self._clock.at(self._link_free_at, self._pulled, sequence)

    def _pulled(self, sequence: Sequence) -> None:
        sequence.group.lease = None
        self.scheduler.transferred(sequence)
        self._wake()
        self._assignments[sequence.group].prompt_done()
