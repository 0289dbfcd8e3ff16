"""A simulated worker: the real scheduler and pool, and steps that only take time."""

import bisect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from baton.balance.window import Counters, Role, WorkerSnapshot
from baton.engines.builtin.core import (
    BlockPool,
    SampledToken,
    SchedulerOutput,
    Sequence,
    SequenceGroup,
)
from baton.planner.clock import Clock
from baton.planner.fast_forward import CountingPool, LendingScheduler
from baton.planner.link import SimulatedLink
from baton.planner.scenario import ClusterLayout, Scenario
from baton.planner.simulated_request import SimulatedRequest
from baton.planner.streams import Streams

_SAMPLED = [SampledToken(0)]
# The engine keeps the next step open for this share of a decode step, less the time to launch it.
_OPEN_SHARE, _LAUNCH_SECONDS = 0.9, 0.0045
# A new request shares the worker's host with the tokens of every running stream.
_WAY_IN_SECONDS_PER_STREAM = 0.00015


@dataclass(slots=True)
class Assignment:
    """A request's stay on one worker."""

    request: SimulatedRequest
    group: SequenceGroup
    prompt_done: Callable[[], None]  # computed here, or pulled
    ended: Callable[[list[int]], None]  # with the blocks that a prefill leaves leased


class _Steps(NamedTuple):
    """Steps under way. With no `step` they only decode, and each takes `growth` longer."""

    began: float
    steps: int
    first: float
    growth: float
    step: SchedulerOutput | None
    streams: tuple[int, int] = (0, 0)  # how many `step` has, and their cached tokens

    def seconds(self, steps: int) -> float:
        return steps * (self.first + self.growth * (steps - 1) / 2)


class SimulatedWorker:
    def __init__(
        self, name: str, size: int, scenario: Scenario, layout: ClusterLayout, clock: Clock
    ) -> None:
        self.name = name
        self._scenario = scenario
        self._type = kind = scenario.types[size]
        self._clock = clock
        pool_class = BlockPool if scenario.prefix_caching or scenario.exact else CountingPool
        self.pool = pool_class(kind.num_kv_blocks, kind.profile.engine.layout.block_size)
        self.scheduler = LendingScheduler(
            self.pool, kind.max_batch_size, layout.max_num_tokens, scenario.prefix_caching
        )
        self._streams = Streams(self.scheduler, self._note_returned)
        self._assignments: dict[SequenceGroup, Assignment] = {}
        self._run: _Steps | None = None
        self._inbox: deque[tuple[float, Callable[[], None]]] = deque()  # with when each came
        pull = kind.pulled_bytes_per_token(layout.prefill_size) / scenario.link_bytes_per_second
        self._link = SimulatedLink(pull, self.pool, clock, self._on_pulled)
        self.scheduler.kv_sources.append(self._link)
        self._first_tokens = self._gaps = 0
        self._first_token_seconds = self._gap_seconds = self._busy_seconds = 0.0

    def submit(self, assignment: Assignment) -> None:
        streams = self.scheduler.num_lent + len(self.scheduler.running)
        delay = _WAY_IN_SECONDS_PER_STREAM * streams
        self._clock.at(self._clock.now + delay, self._accept, assignment)

    def _accept(self, assignment: Assignment) -> None:
        group = assignment.group
        self._assignments[group] = assignment
        if group.request.phase == "decode":
            self._link.tickets.add(group)
            group.append(group.sequences[0], 0, None)  # the first token comes with the ticket
            self.scheduler.add(group)  # a pull needs no place in a step, so it starts with the next
            self._wake()
        else:
            self._post(partial(self.scheduler.add, group))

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

    def _post(self, action: Callable[[], None]) -> None:
        self._inbox.append((self._clock.now, action))
        self._wake()

    def _wake(self) -> None:
        if self._run is None:
            self._begin(self._clock.now)
        else:
            self._catch_up()

    def _begin(self, scheduled_at: float, sustained: bool = False) -> None:
        """Start the next step, which knows only of what had come by `scheduled_at`."""
        scheduler, streams, step = self.scheduler, self._streams, None
        while self._inbox and self._inbox[0][0] <= scheduled_at:
            self._inbox.popleft()[1]()
        if scheduler.num_lent:
            streams.make_room()
        if scheduler.waiting or scheduler.running:
            step = scheduler.schedule()
        now, count, cached = self._clock.now, scheduler.num_lent, streams.cached_tokens
        if step is not None:
            decodes = [seq.start for seq in step.sequences if len(seq.token_ids) == 1]
            prefills = [(seq.start, seq.end) for seq in step.sequences[len(decodes) :]]
            count, cached = count + len(decodes), cached + sum(decodes)
            seconds = self._type.step_seconds(count, cached, prefills, sustained)
            self._start(_Steps(now, 1, seconds, 0, step, (count, cached)))
        elif count:
            first = self._type.step_seconds(count, cached)
            growth = self._type.profile.times.per_cached_token * count
            steps = 1 if self._inbox else streams.steps_until_change()
            self._start(_Steps(now, steps, first, growth, None))
        elif self._inbox:  # no step was launched ahead
            self._begin(now, sustained)
        elif scheduler.blocked_by_leases:
            self._give_up_pulls()

    def _give_up_pulls(self) -> None:
        """As the engine does when its own leases, from before a move, leave no room for them."""
        for sequence in self.scheduler.waiting:
            if sequence.group in self._link.tickets:
                self._link.tickets.remove(sequence.group)
                self._clock.at(self._clock.now, self._assignments[sequence.group].prompt_done)

    def _start(self, run: _Steps) -> None:
        self._run = run
        self._clock.at(run.began + run.seconds(run.steps), self._end_run, run)

    def _catch_up(self) -> None:
        """End a run of steps with the one under way, so that the scheduler gets its turn."""
        if (run := self._run) is None or run.steps == 1:
            return
        elapsed = self._clock.now - run.began
        if done := bisect.bisect_right(range(1, run.steps), elapsed, key=run.seconds):
            self._streams.allocate(1, done + 1)
            self._advance(run, done)
        self._start(
            _Steps(run.began + run.seconds(done), 1, run.first + run.growth * done, 0, None)
        )

    def _advance(self, run: _Steps, steps: int) -> None:
        seconds, count = run.seconds(steps), self.scheduler.num_lent
        self._busy_seconds += seconds
        self._gaps += steps * count
        self._gap_seconds += seconds * count
        self._streams.advance(steps, run.first + run.growth * (steps - 1))

    def _end_run(self, run: _Steps) -> None:
        if run is not self._run:
            return
        if run.steps > 1:
            self._streams.allocate(1, run.steps)
        self._advance(run, run.steps)
        for sequence in self._streams.take_ended():
            self._end(sequence)
        if run.step is not None:
            output = {scheduled.seq_id: _SAMPLED for scheduled in run.step.sequences}
            new_tokens = self.scheduler.update_from_output(run.step, output)
            sampled = [group.sequences[0] for group in new_tokens]
            for sequence in sampled:
                self._append_token(sequence)
            if not self._scenario.exact:
                self._streams.borrow(sampled)
        self.pool.take_events()
        self._run = None
        had_prompt = run.step is not None and run.step.sequences[-1].is_prefill
        self._begin(self._next_scheduled_at(run), had_prompt)

    def _next_scheduled_at(self, run: _Steps) -> float:
        """With overlap, the step after `run` was scheduled while the last of `run` was running."""
        if not (self._inbox and self._type.profile.overlaps):
            return self._clock.now
        began = run.began + run.seconds(run.steps - 1)
        if self.scheduler.waiting or (run.step is not None and not run.streams[0]):
            return began
        decode = self._type.step_seconds(*run.streams) if run.step else self._clock.now - began
        return began + max(_OPEN_SHARE * decode - _LAUNCH_SECONDS, 0)

    def _append_token(self, sequence: Sequence) -> None:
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
            self.pool.lease(sequence.block_table)
            self._end(sequence)
            return
        group.append(sequence, 0, None)
        assignment.request.receive(now)
        if sequence.finish_reason is not None:
            self._end(sequence)

    def _note_returned(self, sequence: Sequence, tokens: int, longest_step: float) -> None:
        self._assignments[sequence.group].request.receive(self._clock.now, tokens, longest_step)

    def _end(self, sequence: Sequence) -> None:
        blocks = sequence.block_table
        self.scheduler.finish(sequence)
        sequence.group.sequences.clear()  # or its tokens would wait for a garbage collection
        self._assignments.pop(sequence.group).ended(blocks)

    def _on_pulled(self, group: SequenceGroup, tell_scheduler: Callable[[], None]) -> None:
        self._post(tell_scheduler)
        self._assignments[group].prompt_done()
