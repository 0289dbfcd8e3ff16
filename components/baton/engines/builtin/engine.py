"""The engine loop: take what has arrived, schedule and launch a step, process an output, report."""

import contextlib
import time
from collections.abc import Callable
from queue import Empty, Queue
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from baton.contract import (
    Abort,
    CacheCleared,
    ClearCache,
    Command,
    Emit,
    EndReason,
    EngineInfo,
    Failure,
    Frame,
    LoadSnapshot,
    OutputBatch,
    Release,
    Request,
    Shutdown,
    StepLoad,
    Ticket,
    UpdateWeights,
    WeightsUpdated,
)
from baton.engines.builtin.core import (
    Executor,
    PendingOutput,
    SampledToken,
    Scheduler,
    SchedulerOutput,
    Sequence,
    SequenceGroup,
)
from baton.engines.builtin.guides.guide_process import GuideProcesses
from baton.engines.builtin.guides.manager import MasksOverdue, MasksReady, StructuredOutputManager
from baton.engines.builtin.handoff import Handoff, Transport
from baton.engines.builtin.input_processor import InputProcessor, NewRequest
from baton.engines.builtin.launch_timer import LaunchTimer
from baton.engines.builtin.sampling.processor_builder import LogitsProcessorBuilder, ProcessorsBuilt
from baton.engines.builtin.stats import EngineStats, step_load
from baton.engines.builtin.vision.results import Embedded, ImagesChanged
from baton.transfer.events import TransferCrashed, TransferEvent

if TYPE_CHECKING:
    from baton.engines.builtin.updates.updater import WeightUpdater
    from baton.engines.builtin.vision.image_inputs import ImageInputs

_NO_ROOM = Failure("overloaded", "reads from a silent prefill worker hold the blocks that it needs")
_NO_TOKENIZER = Failure("invalid_request", "this engine has no tokenizer to follow a guide with")
_BUSY = "the weights cannot be updated while a request is open"
# The next step waits for the masks that follow from the last one, but only for this share of that
# step's time. An ordinary guide then misses no step, and a costly one causes little delay.
_MASK_WAIT_SHARE = 0.5
_MAX_MASK_WAIT_SECONDS = 0.05


class CopyEnded(NamedTuple):
    """Of the host cache."""

    on_done: Callable[[], None]


_ThreadResult = CopyEnded | ProcessorsBuilt | MasksReady | MasksOverdue | Embedded | ImagesChanged
_Order = Abort | ClearCache | UpdateWeights | Shutdown
InboxItem = NewRequest | _Order | _ThreadResult | TransferEvent | TransferCrashed


class _LaunchedStep(NamedTuple):
    step: SchedulerOutput
    output: PendingOutput
    load: StepLoad
    launched_at: float


class BuiltinEngine:
    def __init__(
        self,
        info: EngineInfo,
        scheduler: Scheduler,
        executor: Executor,
        processor_builder: LogitsProcessorBuilder,
        transport: Transport | None,
        inbox: Queue[InboxItem],
        emit: Emit,
        overlap: bool,
        images: "ImageInputs | None" = None,
        guides: GuideProcesses | None = None,
        resources: contextlib.ExitStack | None = None,
        copy_progress: Callable[[], dict[str, int]] = dict,
        updater: "WeightUpdater | None" = None,
    ) -> None:
        """`resources` are closed last, when `run` ends."""
        self.info = info
        self._resources = resources or contextlib.ExitStack()
        self._copy_progress = copy_progress
        self._scheduler = scheduler
        self._executor = executor
        self._processor_builder = processor_builder
        self._guides = None if guides is None else StructuredOutputManager(guides, inbox.put)
        self._awaited_masks: dict[SequenceGroup, list[Sequence]] = {}
        self._masks_deadline = 0.0
        self._transport = transport
        self._handoff = Handoff(info.layout, scheduler.pool, transport)
        scheduler.kv_sources.append(self._handoff)
        self._images = images
        self._input_processor = InputProcessor(info, transport, images, emit)
        self._inbox = inbox
        self._emit = emit
        self._overlap = overlap
        self._in_flight: _LaunchedStep | None = None
        self._launch_timer = LaunchTimer()
        self._launch_deadline = 0.0
        self._groups: dict[str, SequenceGroup] = {}
        self._health_checks: set[SequenceGroup] = set()
        self._frames: list[Frame] = []
        self._cleared: list[CacheCleared] = []
        self._updater = updater
        self._updates: list[UpdateWeights] = []
        self._stats = EngineStats()
        self._iterations = 0
        self._idle = False
        self._reported_load: LoadSnapshot | None = None
        self._stopping = False

    def send(self, command: Command) -> None:
        match command:
            case Request():
                self._inbox.put(self._input_processor.process(command))
            case Release():
                self._input_processor.release(command.ticket)
            case _:
                self._inbox.put(command)

    def run(self) -> None:
        with self._resources:
            self._serve()

    def _serve(self) -> None:
        try:
            self._report()
            while not self._stopping:
                if not self.iterate() and not self._stopping:
                    self._handle(self._wait_for_item())
                self._wait_for_arrivals()
        finally:
            self._processor_builder.close()
            if self._guides is not None:
                self._guides.close()
            if self._images is not None:
                self._images.service.close()
            if self._transport is not None:
                self._transport.close()

    def progress(self) -> int | None:
        if not self._idle:
            return self._iterations
        return None if self._images is None else self._images.service.progress()

    def thread_progress(self) -> dict[str, int]:
        """A count for each helper thread that has work to do, which rises while it does it."""
        counts = self._processor_builder.thread_progress() | self._copy_progress()
        if self._transport is not None:
            counts |= self._transport.thread_progress()
        if self._images is not None:
            counts |= self._images.service.thread_progress()
        return counts

    def iterate(self) -> bool:
        """One turn of the loop. False if nothing more can happen until something arrives."""
        self._iterations += 1
        self._wait_for_masks()
        while not self._inbox.empty():
            self._handle(self._inbox.get())
        scheduled_at = time.monotonic()
        step = self._scheduler.schedule()
        for group in self._scheduler.admitted:
            self._stats.record_admitted(group)
        for group in self._scheduler.needing_encoder:
            self._request_embeddings(group)
        unblocked = self._unblock_queue()
        if step is not None and not self._overlap:
            self._report()  # the step may take long
        to_process = None if step is None else self._launch(step)
        if self._overlap:  # process the previous step's output while this one runs
            to_process, self._in_flight = self._in_flight, to_process
            self._launch_timer.record_launch(time.monotonic() - scheduled_at)
        if to_process is not None:
            self._process_output(to_process)
        if self._scheduler.host_cache is not None:
            self._scheduler.host_cache.store_ahead()
        self._report()
        self._update_weights()
        stepped = step is not None or to_process is not None
        return stepped or unblocked or bool(self._scheduler.needing_encoder)

    def _unblock_queue(self) -> bool:
        """See that handoffs do not hold up the queue for ever. Return whether a request ended."""
        if self._scheduler.blocked_by_leases:
            waiting = [sequence.group for sequence in self._scheduler.waiting]
            self._handoff.break_deadlock(waiting + (self._guides.queued if self._guides else []))
        group = self._scheduler.unschedulable(self._handoff.num_stuck_blocks)
        if group is not None:
            self._end(group, "error", _NO_ROOM)
        return group is not None

    def _wait_for_item(self) -> InboxItem:
        self._idle = True
        item = self._inbox.get()
        self._idle = False
        return item

    def _wait_for_arrivals(self) -> None:
        """While a step runs and no prompt waits, keep the next step open for a new request."""
        with contextlib.suppress(Empty):
            while not self._scheduler.waiting and not self._stopping:
                if (seconds := self._launch_deadline - time.monotonic()) <= 0:
                    return
                self._handle(self._inbox.get(timeout=seconds))

    def _wait_for_masks(self) -> None:
        with contextlib.suppress(Empty):
            while self._awaited_masks and (seconds := self._masks_deadline - time.monotonic()) > 0:
                self._handle(self._inbox.get(timeout=seconds))
        self._awaited_masks.clear()

    def _handle(self, item: InboxItem) -> None:
        match item:
            case NewRequest():
                self._add_request(item)
            case Embedded(SequenceGroup() as group):
                self._on_embeddings(group, item)
            case ProcessorsBuilt(group, failure):
                if failure is not None:
                    self._end(group, "error", failure)
                elif group.guided:
                    self._request_masks(group, group.unfinished)
                elif not group.ended:
                    self._scheduler.add(group)
            case MasksReady():
                self._on_masks(item)
            case MasksOverdue():
                item.group.masks_overdue = True
            case Abort():
                if aborted := self._groups.get(item.request_id):
                    self._end(aborted, "cancelled")
            case ClearCache():
                self._cleared.append(self._clear_caches())
            case UpdateWeights():
                self._updates.append(item)
            case CopyEnded():
                item.on_done()
            case Shutdown():
                self._stopping = True
            case TransferCrashed():
                raise RuntimeError(f"the {item.thread} thread failed") from item.error
            case Embedded() | ImagesChanged():
                pass  # the report that follows has the new counts
            case _:
                if arrived := self._handoff.handle(item):
                    self._stats.count_prompt(arrived, "transferred")

    def _clear_caches(self) -> CacheCleared:
        host_cache = self._scheduler.host_cache
        num_in_host = 0 if host_cache is None else host_cache.clear()
        pool = self._scheduler.pool.clear()
        if self._images is not None:
            self._images.service.clear_cache()
        return CacheCleared(pool.evicted_blocks + num_in_host, pool.held_blocks)

    def _update_weights(self) -> None:
        """A step or a copy can outlive its request, and its blocks must not outlive the weights."""
        pool = self._scheduler.pool
        while self._updates:
            if self._updater is None or self._groups:
                updated = WeightsUpdated(self.info.layout, self.info.update_refusal or _BUSY)
            elif self._in_flight is None and pool.num_available == pool.num_blocks:
                updated = self._updater.update(self._updates[0].folder, self.info.layout)
            else:
                return
            del self._updates[0]
            if updated.refusal is None:
                self._clear_caches()
                self.info = self._input_processor.info = replace(self.info, layout=updated.layout)
                self._handoff.layout = updated.layout
                self._report()
            self._emit(OutputBatch(updated=(updated,)))

    def _add_request(self, new: NewRequest) -> None:
        """A group gets its embeddings, logits processors and masks before the scheduler sees it."""
        group = new.group
        self._groups[group.request.request_id] = group
        if group.request.probe:
            self._health_checks.add(group)
        self._stats.record_queued(group, new.arrived_at)
        num_from_ticket = sum(len(seq.token_ids) - group.prompt_len for seq in group.sequences)
        self._stats.count_generated(group, num_from_ticket)
        if new.lease is not None:
            self._handoff.add(group, new.lease)
        if new.recompute_cause is not None:
            self._handoff.report_recompute(new.recompute_cause)
        if new.refusal is not None:
            self._end(group, "error", Failure("invalid_request", new.refusal))
        elif group.request.images and not group.images:
            self._request_embeddings(group)
        elif group.unfinished:
            self._processor_builder.build(group, self._inbox.put)
        else:
            self._end(group, group.finish_reason)

    def _request_masks(self, group: SequenceGroup, sequences: list[Sequence]) -> None:
        if self._guides is None:
            self._end(group, "error", _NO_TOKENIZER)
        elif not group.ended:
            if speculator := self._scheduler.speculator:
                for sequence in sequences:  # each drafted token needs a mask too
                    speculator.prepare(sequence)
            self._guides.request_masks(group, sequences)

    def _on_masks(self, ready: MasksReady) -> None:
        group = ready.group
        group.masks_overdue = False
        self._awaited_masks.pop(group, None)
        if ready.failure is not None:
            self._end(group, "error", ready.failure)
        for sequence, masks in ready.masks.items():
            sequence.mask, *sequence.draft_masks = masks
            if sequence.status == "waiting_for_mask":
                self._scheduler.requeue(sequence)
        if not group.ended and all(sequence.status == "new" for sequence in group.unfinished):
            self._scheduler.add(group)

    def _request_embeddings(self, group: SequenceGroup) -> None:
        assert self._images is not None
        self._images.request_embeddings(group)

    def _on_embeddings(self, group: SequenceGroup, embedded: Embedded) -> None:
        assert self._images is not None
        was_expanded = bool(group.images)  # then the scheduler has the group already
        if group.ended:
            return
        if failure := self._images.accept(group, embedded):
            self._end(group, "error", failure)
        elif was_expanded:
            for sequence in group.sequences:
                if sequence.status == "waiting_for_encoder":
                    self._scheduler.requeue(sequence)
        else:
            self._processor_builder.build(group, self._inbox.put)

    def _launch(self, step: SchedulerOutput) -> _LaunchedStep:
        launched_at = time.monotonic()
        output = self._executor.execute(step, self._scheduler.sequences)
        return _LaunchedStep(step, output, step_load(step, self._scheduler), launched_at)

    def _process_output(self, launched: _LaunchedStep) -> None:
        output = launched.output.wait()
        seconds = self._stats.record_step(launched.load, launched.launched_at)
        if self._scheduler.pause_limit is not None:
            self._scheduler.pause_limit.record(launched.step, seconds)
        if self._in_flight is not None:  # it begins now
            self._launch_timer.record_step(launched.load, seconds)
            delay = self._launch_timer.delay(self._in_flight.load)
            self._launch_deadline = time.monotonic() + delay
        for group, tokens in self._scheduler.update_from_output(launched.step, output).items():
            has_scores = bool(group.prompt_logprobs) and not group.prompt_counted
            self._on_tokens(group, tokens)
            if has_scores:  # those of several requests could exceed the size of one message
                self._report()
        for group, sequences in self._awaited_masks.items():
            self._request_masks(group, sequences)
        now = time.monotonic()
        wait = min((now - launched.launched_at) * _MASK_WAIT_SHARE, _MAX_MASK_WAIT_SECONDS)
        self._masks_deadline = now + wait

    def _on_tokens(self, group: SequenceGroup, tokens: dict[Sequence, list[SampledToken]]) -> None:
        self._stats.count_prompt(group, "computed")
        for sampled in tokens.values():
            for token in sampled:
                if token.failure is not None:
                    self._end(group, "error", token.failure)
                    return
        if group.request.phase == "prefill":
            first_tokens = [sampled[0] for sampled in tokens.values()]
            self._end(group, "length", ticket=self._handoff.issue_ticket(group, first_tokens))
            return
        for sequence, sampled in tokens.items():
            self._append(sequence, sampled)

    def _append(self, sequence: Sequence, sampled: list[SampledToken]) -> None:
        group = sequence.group
        for token in sampled:
            self._frames.append(group.append(sequence, token.token_id, token.logprobs))
            self._stats.count_generated(group, 1)
            if sequence.finish_reason is not None:
                self._scheduler.finish(sequence)
                if not group.unfinished:
                    self._end(group, group.finish_reason)
                return
        if group.guided:
            self._awaited_masks.setdefault(group, []).append(sequence)

    def _end(
        self,
        group: SequenceGroup,
        reason: EndReason,
        failure: Failure | None = None,
        ticket: Ticket | None = None,
    ) -> None:
        if group.ended:
            return
        self._handoff.abort(group)
        if self._guides is not None:
            self._guides.abort(group)
            self._awaited_masks.pop(group, None)
        if group.request.images and self._images is not None:
            self._images.abort(group)
        for sequence in group.sequences:
            self._scheduler.finish(sequence)
        del self._groups[group.request.request_id]
        self._health_checks.discard(group)
        self._stats.record_ended(group)
        self._frames.append(group.end(reason, failure, ticket))

    def _report(self) -> None:
        frames, self._frames = tuple(self._frames), []
        events, transfers = self._scheduler.pool.take_events(), self._handoff.take_reports()
        cleared, self._cleared = tuple(self._cleared), []
        steps, waits = self._stats.take_timings()
        load = self._load_snapshot()
        if any((steps, frames, events, transfers, cleared, waits)) or load != self._reported_load:
            self._reported_load = load
            self._emit(OutputBatch(frames, events, transfers, load, None, steps, waits, cleared))

    def _load_snapshot(self) -> LoadSnapshot:
        scheduler, blocks = self._scheduler, self._scheduler.pool.counts()
        for group in self._health_checks:  # its blocks are free again in a moment
            num_held = sum(len(sequence.block_table) for sequence in group.sequences)
            blocks["active"] -= num_held
            blocks["free"] += num_held
        running = {sequence.group for sequence in scheduler.running} - self._health_checks
        loading = {sequence.group for sequence in scheduler.loading}
        transferring, host_cache = len(loading - running), scheduler.host_cache
        waiting = len(self._groups) - len(self._health_checks) - len(running) - transferring
        load = LoadSnapshot(
            blocks,
            {"waiting": waiting, "transferring": transferring, "running": len(running)},
            dict(self._stats.prompt_tokens),
            self._stats.generated_tokens,
            (blocks["active"] + blocks["leased"],),
            {
                "preemptions": scheduler.preemptions,
                "evictions": scheduler.pool.evictions,
                "expired_leases": self._handoff.expired_leases,
            },
            speculative_tokens=dict(scheduler.drafted_tokens) if scheduler.speculator else {},
            host_blocks=host_cache.counts() if host_cache else {},
            host_copies=dict(host_cache.copied) if host_cache else {},
        )
        return load if self._images is None else self._images.service.add_to(load)
