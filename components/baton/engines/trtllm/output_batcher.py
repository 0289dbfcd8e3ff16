"""What the adapter tells its worker: one batch for each turn of the event loop."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from baton.contract import (
    BlocksRemoved,
    CacheCleared,
    Emit,
    EngineInfo,
    Frame,
    ImageSource,
    KvEvent,
    LoadSnapshot,
    OutputBatch,
    StepReport,
    Total,
    TransferReport,
)
from baton.contract.background import OnFailure
from baton.engines.trtllm.iteration_stats import Stats, rank_of, step_report

RequestState = Literal["waiting", "transferring", "running"]


class OutputBatcher:
    """Use it on the event loop only. A change of the counters goes out with the next batch."""

    def __init__(self, emit: Emit, info: EngineInfo, on_failure: OnFailure) -> None:
        self.requests: Counter[RequestState] = Counter(
            {"waiting": 0, "transferring": 0, "running": 0}
        )
        self.prompt_tokens: Counter[Literal["computed", "cached", "transferred"]] = Counter(
            {"computed": 0, "cached": 0, "transferred": 0}
        )
        self.generated_tokens = 0
        self.pending_handoffs = 0
        # False during a health check. Statistics name no request, but a check runs only when idle.
        self.counts_iterations = False
        self._totals: Counter[Total] = Counter()
        self._images: Counter[ImageSource] = Counter()
        if info.takes_images:
            self._images.update({"encoded": 0, "transferred": 0})
            self._totals["image_fallbacks"] = 0
        self._emit = emit
        self._on_failure = on_failure
        self._num_blocks = info.num_blocks
        self._used_blocks = [0] * info.data_parallel_size
        self._knows_blocks = False
        self._frames: list[Frame] = []
        self._kv_events: list[KvEvent] = []
        self._transfers: list[TransferReport] = []
        self._steps: list[StepReport] = []
        self._queue_seconds: list[float] = []
        self._cleared: list[CacheCleared] = []
        self._native_metrics: str | None = None
        self._is_scheduled = False

    @property
    def used_blocks(self) -> int:
        """On all ranks, as of their latest statistics."""
        return sum(self._used_blocks)

    def add_frame(self, frame: Frame) -> None:
        self._frames.append(frame)
        self.schedule()

    def add_kv_events(self, events: Iterable[KvEvent]) -> None:
        for event in events:
            self._kv_events.append(event)
            removed = len(event.block_hashes) if isinstance(event, BlocksRemoved) else 0
            self._totals["evictions"] += removed
        self.schedule()

    def add_cleared(self, cleared: CacheCleared, events: Iterable[KvEvent] = ()) -> None:
        self._kv_events += events
        self._cleared.append(cleared)
        self.schedule()

    def add_queue_time(self, seconds: float) -> None:
        self._queue_seconds.append(seconds)
        self.schedule()

    def add_transfer(self, report: TransferReport) -> None:
        self._transfers.append(report)
        self.schedule()

    def count_images(self, source: ImageSource, count: int) -> None:
        self._images[source] += count

    def count_image_fallbacks(self, count: int) -> None:
        self._totals["image_fallbacks"] += count

    def set_native_metrics(self, text: str) -> None:
        self._native_metrics = text
        self.schedule()

    def record_iteration(self, stats: Stats) -> None:
        """Take the pool's state and the step from an iteration's statistics. Schedules nothing."""
        used = (stats.get("kvCacheStats") or {}).get("usedNumBlocks")
        rank = rank_of(stats)
        if used is not None and rank < len(self._used_blocks):
            self._used_blocks[rank] = used
            self._knows_blocks = True
        if batching := stats.get("inflightBatchingStats"):
            self._totals["preemptions"] += batching.get("numPausedRequests", 0)
        if self.counts_iterations and (step := step_report(stats)) is not None:
            self._steps.append(step)

    def schedule(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        batch = OutputBatch(
            tuple(self._frames),
            tuple(self._kv_events),
            tuple(self._transfers),
            self._load(),
            self._native_metrics,
            tuple(self._steps),
            tuple(self._queue_seconds),
            tuple(self._cleared),
        )
        self._steps, self._queue_seconds, self._cleared = [], [], []
        self._frames, self._kv_events, self._transfers = [], [], []
        self._native_metrics, self._is_scheduled = None, False
        try:
            self._emit(batch)
        except Exception as error:  # its requests would wait for these frames for ever
            self._on_failure(error)

    def _load(self) -> LoadSnapshot:
        # The engine counts reusable blocks as free, and those that await a pull as used.
        blocks: dict[Literal["free", "cached", "active", "leased"], int] = {}
        if self._knows_blocks and self._num_blocks is not None:
            used = self.used_blocks
            blocks = {"free": self._num_blocks * len(self._used_blocks) - used, "active": used}
        return LoadSnapshot(
            blocks=blocks,
            requests=dict(self.requests),
            prompt_tokens=dict(self.prompt_tokens),
            generated_tokens=self.generated_tokens,
            used_blocks_by_rank=tuple(self._used_blocks) if self._knows_blocks else (),
            totals=dict(self._totals),
            images=dict(self._images),
            pending_handoffs=self.pending_handoffs,
        )
