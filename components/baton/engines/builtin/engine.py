"""The engine loop: take what has arrived, launch a step, land a step, report."""

import contextlib
import time
from collections.abc import Iterator
from itertools import islice
from queue import Empty, Queue
from typing import TYPE_CHECKING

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
)
from baton.engines.builtin.core.scheduler import Scheduler
from baton.engines.builtin.core.sequence import Sequence, SequenceGroup
from baton.engines.builtin.core.step import Chunk, Launched, Runner, SampledToken, Step
from baton.engines.builtin.guides.guide_process import GuideProcesses
from baton.engines.builtin.guides.manager import MasksOverdue, MasksReady, StructuredOutputManager
from baton.engines.builtin.handoff import Handoff, Transport
from baton.engines.builtin.input_processor import Arrival, InputProcessor
from baton.engines.builtin.sampling.processor_builder import LogitsProcessorBuilder, ProcessorsBuilt
from baton.engines.builtin.stats import EngineStats
from baton.engines.builtin.step_load import step_load
from baton.engines.builtin.vision.results import Embedded, ImagesChanged
from baton.transfer.events import LeaseEnded, TransferCrashed, TransferEvent

if TYPE_CHECKING:
    from baton.engines.builtin.vision.image_inputs import ImageInputs

_NO_ROOM = Failure("overloaded", "reads from a silent prefill worker hold the blocks that it needs")
_NO_TOKENIZER = Failure("invalid_request", "this engine has no tokenizer to follow a guide with")
# The next step waits for the masks that the last one made due, but only for this share of that
# step's time. An ordinary guide then misses no step, and a costly one delays it but little.
_MASK_WAIT_SHARE = 0.5
_MAX_MASK_WAIT_SECONDS = 0.05
_MaskNews = MasksReady | MasksOverdue
_News = ProcessorsBuilt | _MaskNews | Embedded | ImagesChanged | TransferEvent | TransferCrashed
InboxItem = Arrival | Abort | ClearCache | Shutdown | _News


class BuiltinEngine:
    def __init__(
        self,
        info: EngineInfo,
        scheduler: Scheduler,
        runner: Runner,
        preparer: LogitsProcessorBuilder,
        transport: Transport | None,
        inbox: Queue[InboxItem],
        emit: Emit,
        overlap: bool,
        images: "ImageInputs | None" = None,
        guides: GuideProcesses | None = None,
    ) -> None:
        self.info = info
        self._scheduler = scheduler
        self._runner = runner
        self._preparer = preparer
        self._masks = None if guides is None else StructuredOutputManager(guides, inbox.put)
        self._masks_due: dict[SequenceGroup, list[Sequence]] = {}
        self._masks_deadline = 0.0
        self._transport = transport
        self._handoff = Handoff(info, scheduler, transport)
        self._images = images
        self._intake = InputProcessor(info, transport, images, emit)
        self._inbox = inbox
        self._emit = emit
        self._overlap = overlap
        self._in_flight: tuple[Step, StepLoad, float, Launched] | None = None
        self._groups: dict[str, SequenceGroup] = {}
        self._probes: set[SequenceGroup] = set()
        self._frames: list[Frame] = []
        self._cleared: list[CacheCleared] = []
        self._tally = EngineStats()
        self._turns = 0
        self._asleep = False
        self._reported_load: LoadSnapshot | None = None
        self._stopping = False

    def send(self, command: Command) -> None:
        match command:
            case Request():
                self._inbox.put(self._intake.receive(command))
            case Release():
                self._intake.release(command.ticket)
            case _:
                self._inbox.put(command)

    def run(self) -> None:
        try:
            self._report()
            while not self._stopping:
                if not self.iterate() and not self._stopping:
                    self._handle(self._await_item())
        finally:
            self._preparer.close()
            if self._masks is not None:
                self._masks.close()
            if self._images is not None:
                self._images.service.close()
            if self._transport is not None:
                self._transport.close()

    def progress(self) -> int | None:
        if not self._asleep:
            return self._turns
        return None if self._images is None else self._images.service.progress()

    def thread_progress(self) -> dict[str, int]:
        """A count for each helper thread that has work due, which rises while it gets on."""
        counts = self._preparer.thread_progress()
        if self._transport is not None:
            counts |= self._transport.thread_progress()
        if self._images is not None:
            counts |= self._images.service.thread_progress()
        return counts

    def iterate(self) -> bool:
        """One turn of the loop. False if nothing more can happen until something arrives."""
        self._turns += 1
        self._await_masks()
        while not self._inbox.empty():
            self._handle(self._inbox.get())
        step = self._scheduler.schedule()
        for group in self._scheduler.admitted:
            self._tally.note_admitted(group)
        self._handoff.start_pulls()
        for group in self._scheduler.parked:
            self._order_embeddings(group)
        if self._scheduler.starved:
            waiting = [sequence.group for sequence in self._scheduler.waiting]
            self._handoff.break_deadlock(waiting + (self._masks.queued if self._masks else []))
        if hopeless := self._scheduler.hopeless(self._handoff.stuck_blocks):
            self._end(hopeless, "error", _NO_ROOM)  # or it would hold up all that wait behind it
        if step is not None and not self._overlap:
            self._report()  # the step may take long
        landing = None if step is None else self._launch(step)
        if self._overlap:
            landing, self._in_flight = self._in_flight, landing
        if landing is not None:
            self._land(*landing)
        self._report()
        acted = any(each is not None for each in (step, landing, hopeless))
        return acted or bool(self._scheduler.parked)

    def _await_item(self) -> InboxItem:
        self._asleep = True
        item = self._inbox.get()
        self._asleep = False
        return item

    def _await_masks(self) -> None:
        with contextlib.suppress(Empty):
            while self._masks_due and (seconds := self._masks_deadline - time.monotonic()) > 0:
                self._handle(self._inbox.get(timeout=seconds))
        self._masks_due.clear()

    def _handle(self, item: InboxItem) -> None:
        match item:
            case Arrival():
                self._tally.note_queued(item.group, item.arrived_at)
                self._open(item.group, item.recompute_cause, item.refusal)
            case Embedded(SequenceGroup() as group):
                self._take_embeddings(group, item)
            case ProcessorsBuilt(group, failure):
                if failure is not None:
                    self._end(group, "error", failure)
                elif group.guided:
                    self._order_masks(group, group.unfinished)
                elif not group.ended:
                    self._scheduler.add(group)
            case MasksReady():
                self._take_masks(item)
            case MasksOverdue():
                item.group.masks_overdue = True
            case Abort():
                if aborted := self._groups.get(item.request_id):
                    self._end(aborted, "cancelled")
            case ClearCache():
                self._cleared.append(self._scheduler.pool.clear())
                if self._images is not None:
                    self._images.service.clear_cache()
            case Shutdown():
                self._stopping = True
            case TransferCrashed():
                raise RuntimeError(f"the {item.thread} thread failed") from item.error
            case Embedded() | ImagesChanged():
                pass  # the report that follows has the new counts
            case _:
                self._tally.expired_leases += isinstance(item, LeaseEnded) and item.expired
                if arrived := self._handoff.handle(item):
                    self._tally.count_prompt(arrived, "transferred")

    def _open(self, group: SequenceGroup, recompute_cause: str | None, refusal: str | None) -> None:
        self._groups[group.request.request_id] = group
        if group.request.probe:
            self._probes.add(group)
        first_tokens = sum(len(each.token_ids) - group.prompt_len for each in group.sequences)
        self._tally.count_generated(group, first_tokens)
        if recompute_cause is not None:
            self._handoff.report_recompute(recompute_cause)
        if refusal is not None:
            self._end(group, "error", Failure("invalid_request", refusal))
        elif group.request.images and not group.images:
            self._order_embeddings(group)
        elif group.unfinished:
            self._preparer.prepare(group, self._inbox.put)
        else:
            self._end(group, group.natural_end())

    def _order_masks(self, group: SequenceGroup, sequences: list[Sequence]) -> None:
        if self._masks is None:
            self._end(group, "error", _NO_TOKENIZER)
        elif not group.ended:
            self._masks.order(group, sequences)

    def _take_masks(self, ready: MasksReady) -> None:
        group = ready.group
        group.masks_overdue = False
        self._masks_due.pop(group, None)
        if ready.failure is not None:
            self._end(group, "error", ready.failure)
        for sequence, mask in ready.masks.items():
            sequence.mask = mask
            if sequence.state == "parked":
                self._scheduler.requeue(sequence)
        if not group.ended and all(sequence.state == "new" for sequence in group.unfinished):
            self._scheduler.add(group)

    def _order_embeddings(self, group: SequenceGroup) -> None:
        assert self._images is not None
        self._images.order(group)

    def _take_embeddings(self, group: SequenceGroup, embedded: Embedded) -> None:
        assert self._images is not None
        was_scheduled = bool(group.images)
        if group.ended:
            return
        if failure := self._images.accept(group, embedded):
            self._end(group, "error", failure)
        elif was_scheduled:
            self._scheduler.unpark(group)
        else:
            self._preparer.prepare(group, self._inbox.put)

    def _launch(self, step: Step) -> tuple[Step, StepLoad, float, Launched]:
        launched_at, launched = time.monotonic(), self._runner.launch(step)
        return step, step_load(step, self._scheduler), launched_at, launched

    def _land(self, step: Step, load: StepLoad, launched_at: float, launched: Launched) -> None:
        results: Iterator[SampledToken] = iter(launched.wait())
        self._tally.note_landed(load, launched_at)
        self._scheduler.land(step)
        for chunk in step.chunks:
            drawn = list(islice(results, len(chunk.draws)))
            # A step launched ahead may draw for a sequence that has ended since.
            if drawn and chunk.sequence.state != "retired":
                self._accept(chunk, drawn)
        for group, sequences in self._masks_due.items():
            self._order_masks(group, sequences)
        now = time.monotonic()
        wait = min((now - launched_at) * _MASK_WAIT_SHARE, _MAX_MASK_WAIT_SECONDS)
        self._masks_deadline = now + wait

    def _accept(self, chunk: Chunk, drawn: list[SampledToken]) -> None:
        group = chunk.sequence.group
        self._tally.count_prompt(group, "computed")
        if failure := next((each.failure for each in drawn if each.failure), None):
            self._end(group, "error", failure)
        elif group.request.phase == "prefill":
            self._end(group, "length", ticket=self._handoff.issue_ticket(chunk.sequence, drawn))
        else:
            self._tally.count_generated(group, len(drawn))
            for sequence, each in zip(chunk.draws, drawn, strict=True):
                self._frames.append(group.append(sequence, each.token_id, each.logprobs))
                if sequence.finish is not None:
                    self._scheduler.retire(sequence)
                    if not group.unfinished:
                        self._end(group, group.natural_end())
                elif group.guided:
                    self._masks_due.setdefault(group, []).append(sequence)

    def _end(
        self,
        group: SequenceGroup,
        reason: EndReason,
        failure: Failure | None = None,
        ticket: Ticket | None = None,
    ) -> None:
        if group.ended:
            return
        self._handoff.abandon(group)
        if self._masks is not None:
            self._masks.abandon(group)
            self._masks_due.pop(group, None)
        if group.request.images and self._images is not None:
            self._images.abandon(group)
        for sequence in group.sequences:
            self._scheduler.retire(sequence)
        del self._groups[group.request.request_id]
        self._probes.discard(group)
        self._tally.note_ended(group)
        self._frames.append(group.end(reason, failure, ticket))

    def _report(self) -> None:
        frames, self._frames = tuple(self._frames), []
        events, transfers = self._scheduler.pool.take_events(), self._handoff.take_reports()
        cleared, self._cleared = tuple(self._cleared), []
        steps, waits = self._tally.take_timings()
        load = self._load()
        if (
            steps
            or frames
            or events
            or transfers
            or cleared
            or waits
            or load != self._reported_load
        ):
            self._reported_load = load
            self._emit(OutputBatch(frames, events, transfers, load, None, steps, waits, cleared))

    def _load(self) -> LoadSnapshot:
        scheduler, blocks = self._scheduler, self._scheduler.pool.counts()
        for probe in self._probes:  # its blocks are free again in a moment
            held = sum(len(sequence.blocks) for sequence in probe.sequences)
            blocks["active"] -= held
            blocks["free"] += held
        running = len({sequence.group for sequence in scheduler.running} - self._probes)
        transferring = len(scheduler.transferring)
        waiting = len(self._groups) - len(self._probes) - running - transferring
        load = LoadSnapshot(
            blocks,
            {"waiting": waiting, "transferring": transferring, "running": running},
            dict(self._tally.prompt_tokens),
            self._tally.generated_tokens,
            (blocks["active"] + blocks["leased"],),
            {
                "preemptions": scheduler.preemptions,
                "evictions": scheduler.pool.evictions,
                "expired_leases": self._tally.expired_leases,
            },
        )
        return load if self._images is None else self._images.service.add_to(load)
