"""The adapter's event loop, and the threads that poll TensorRT-LLM."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import uvloop

from baton.cause_log import CauseLog
from baton.contract import (
    Abort,
    CacheCleared,
    ClearCache,
    Command,
    Emit,
    EngineInfo,
    Release,
    Request,
    Sampling,
    Shutdown,
)
from baton.contract.background import Tasks, start_thread
from baton.engines.trtllm.capabilities import Capabilities
from baton.engines.trtllm.frame_writer import FrameWriter
from baton.engines.trtllm.image_inputs import ImageInputs
from baton.engines.trtllm.image_requests import ImageRequests
from baton.engines.trtllm.iteration_stats import Stats, rank_of
from baton.engines.trtllm.kv_events import EventTranslator
from baton.engines.trtllm.kv_puller import KvPuller
from baton.engines.trtllm.library import Library
from baton.engines.trtllm.native_metrics import NativeMetrics
from baton.engines.trtllm.options import TrtllmOptions
from baton.engines.trtllm.output_batcher import OutputBatcher
from baton.engines.trtllm.pending_handoffs import PendingHandoffs
from baton.engines.trtllm.phase_runner import PhaseRunner
from baton.engines.trtllm.polling import Poller
from baton.engines.trtllm.runs import Progress, RequestFailed, RunLauncher

logger = logging.getLogger(__name__)

_EVENTS_SECONDS = 0.01
_STATS_SECONDS = 0.05
_STATS_WAIT_SECONDS = 2
_DEFAULT_TRANSFER_TIMEOUT_MS = 60_000
_METRICS_SECONDS = 0.5
_HEALTH_SECONDS = 1.0
_SHUTDOWN_SECONDS = 20
_DEAD_SECONDS = 2  # open requests wait at most twice this to learn that the engine died
_PROBE = Request("", (1,), Sampling(temperature=0), probe=True)


class TrtllmEngine:
    def __init__(
        self,
        library: Library,
        llm: Any,
        info: EngineInfo,
        options: TrtllmOptions,
        first_stats: list[Stats],
        emit: Emit,
        image_inputs: ImageInputs | None = None,
    ) -> None:
        self.info = info
        self._llm = llm
        self._loop = uvloop.new_event_loop()
        self._loop_ended: asyncio.Future[None] = self._loop.create_future()
        self._stopping = threading.Event()
        self._cause_of_death: BaseException | None = None
        self._spawn = Tasks(self._fail).spawn
        self._loop_ticks = 0
        self._open: dict[str, tuple[Request, FrameWriter, asyncio.Future[None]]] = {}
        self._batcher = OutputBatcher(emit, info, self._fail)
        self._events = EventTranslator(info.layout.block_size)
        self._metrics = NativeMetrics(library, str(llm.args.model))
        capabilities = Capabilities.of(library, llm.args, info)
        timeout_ms = getattr(llm.args.cache_transceiver_config, "kv_transfer_timeout_ms", None)
        self._progress = Progress(timeout_ms)
        timeout_seconds = (timeout_ms or _DEFAULT_TRANSFER_TIMEOUT_MS) / 1000
        self._launcher = RunLauncher(
            library, llm, capabilities, self._events, options, self._progress
        )
        self._puller = KvPuller(
            library, self._launcher, capabilities, info.layout, timeout_seconds, self._spawn
        )
        self._pending = PendingHandoffs(self._batcher, timeout_seconds)
        self._images = ImageRequests(image_inputs, info, self._batcher) if image_inputs else None
        self._phase_runner = PhaseRunner(
            library,
            info,
            capabilities,
            self._launcher,
            self._puller,
            self._pending,
            self._metrics,
            self._images,
        )
        self._stats = Poller(
            "statistics",
            partial(llm.get_stats, timeout=0),
            partial(self._call_on_loop, self._take_stats),
            _STATS_SECONDS,
        )
        self._pollers = [self._stats]
        self._bad_events = CauseLog(logger, "A KV event is left out of the router's picture: %s")
        for stats in first_stats:
            self._batcher.record_iteration(stats)
        self._iterations = 0
        self._idle_used_blocks = self._batcher.used_blocks
        reporting_ranks = {rank_of(stats) for stats in first_stats}
        self._sees_whole_pool = len(reporting_ranks) == info.data_parallel_size

    def send(self, command: Command) -> None:
        if isinstance(command, Shutdown):
            self._stopping.set()
        else:
            self._call_on_loop(self._handle, command)

    def progress(self) -> int | None:
        return self._progress.value() if self._open else None

    def thread_progress(self) -> dict[str, int]:
        images = {} if self._images is None else self._images.thread_progress()
        return {"adapter": self._loop_ticks} | images

    def run(self) -> None:
        # The loop has a thread of its own: a call into a dead engine can block it for ever.
        thread = start_thread("trtllm-loop", self._run_loop, self._fail)
        self._stopping.wait()
        self._launcher.close()
        self._call_on_loop(self._loop_ended.set_result, None)
        thread.join(_DEAD_SECONDS)
        if self._cause_of_death is not None:
            shut_down(self._llm, _DEAD_SECONDS)
            raise self._cause_of_death
        shut_down(self._llm)

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        self._batcher.schedule()
        self._spawn(self._publish_metrics())
        self._spawn(self._pending.watch(self._is_pool_empty))
        llm = self._llm
        if llm.args.enable_iter_perf_stats:
            self._stats.start(self._is_busy, self._stopping, self._fail)
        if llm.args.kv_cache_config.event_buffer_max_size > 0:
            fetch = partial(llm.get_kv_cache_events, timeout=0)
            events = Poller(
                "KV events", fetch, partial(self._call_on_loop, self._take_events), _EVENTS_SECONDS
            )
            self._pollers.append(events)
            events.start(self._is_busy, self._stopping, self._fail)
        if hasattr(llm, "_check_health"):  # nothing public tells that an idle engine has died
            start_thread("trtllm-health", self._watch_health, self._fail)
        await self._loop_ended

    def _handle(self, command: Command) -> None:
        match command:
            case Request():
                if not self._open:
                    self._progress.record()
                self._batcher.counts_iterations = not command.probe
                writer = FrameWriter(command, self._batcher)
                task = self._spawn(self._answer(command, writer))
                self._open[command.request_id] = command, writer, task
            case Abort() if command.request_id in self._open:
                request, writer, task = self._open[command.request_id]
                task.cancel()
                writer.cancel()
                self._close(request)
            case Release():
                self._puller.release(command.ticket)
                if self._images is not None:
                    self._images.release(command.ticket)
            case ClearCache():
                if refusal := self._reset_cache():
                    self._batcher.add_cleared(CacheCleared(refusal=refusal))
                else:
                    events = list(self._events.remove_all())
                    count = sum(len(event.block_hashes) for event in events)
                    self._batcher.add_cleared(CacheCleared(count), events)

    def _reset_cache(self) -> str | None:
        """It blocks the loop, so that no request starts meanwhile. Return why it cannot be done."""
        if not hasattr(self._llm, "reset_prefix_cache"):
            return "this release of TensorRT-LLM has no reset_prefix_cache; restart the worker"
        if self._open:
            return "TensorRT-LLM clears its cache only while no request is open"
        try:
            self._llm.reset_prefix_cache()
        except Exception as error:  # its RPC errors share no base with the others
            return f"TensorRT-LLM refused: {error}"
        return None

    async def _answer(self, request: Request, writer: FrameWriter) -> None:
        try:
            writer.finish(await self._phase_runner.serve(request, writer))
        except RequestFailed as error:
            writer.fail(error.failure)
        self._close(request)

    def _close(self, request: Request) -> None:
        del self._open[request.request_id]
        if request.ticket is not None:
            self._puller.release(request.ticket)
        if self._images is not None:
            self._images.close(request)

    def _is_busy(self) -> bool:
        return bool(self._open)

    async def _is_pool_empty(self) -> bool:
        """An idle engine frees pulled blocks without reporting it, so a probe forces statistics."""
        if not self._sees_whole_pool or not await self._read_stats() or self._open:
            return False
        iterations = self._iterations
        try:
            async with asyncio.timeout(_STATS_WAIT_SECONDS):  # a full pool makes it wait
                (await self._launcher.launch(_PROBE, 1).begin()).abort()
        except (RequestFailed, TimeoutError):
            return False
        # A call that misses its deadline loses the statistics that it took.
        is_current = await self._read_stats() and self._iterations > iterations
        # The engine keeps some blocks for itself, so compare with its use after the warm-up.
        return is_current and self._batcher.used_blocks <= self._idle_used_blocks

    async def _read_stats(self) -> bool:
        """Wait until the statistics of all iterations so far have been taken, or give up."""
        now = time.monotonic()
        while self._stats.read_until < now:
            if time.monotonic() > now + _STATS_WAIT_SECONDS:
                return False
            await asyncio.sleep(_STATS_SECONDS)
        await asyncio.sleep(0)  # let the loop run the poller's callback first
        return True

    def _take_stats(self, iterations: list[Stats]) -> None:
        self._progress.record()
        self._iterations += len(iterations)
        for stats in iterations:
            self._batcher.record_iteration(stats)
            self._metrics.record_iteration(stats)
        self._batcher.schedule()

    def _take_events(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            try:
                self._batcher.add_kv_events(list(self._events.translate([event])))
            except (ValueError, KeyError, TypeError) as error:  # a bad event must not be fatal
                self._bad_events.note(f"{type(error).__name__}: {error}")

    def _watch_health(self) -> None:
        while not self._stopping.wait(_HEALTH_SECONDS):
            if not self._llm._check_health():
                cause = getattr(getattr(self._llm, "_executor", None), "_fatal_error", None)
                self._fail(RuntimeError(f"TensorRT-LLM has died: {cause or 'it gives no cause'}"))

    async def _publish_metrics(self) -> None:
        while True:
            self._loop_ticks += 1
            for poller in self._pollers:
                poller.warn_if_stalled()
            if (text := self._metrics.text_if_changed()) is not None:
                self._batcher.set_native_metrics(text)
            await asyncio.sleep(_METRICS_SECONDS)

    def _call_on_loop(self, function: Callable[[Any], None], argument: Any) -> None:
        """From any thread: run `function` on the loop. An error there is fatal."""

        def guarded() -> None:
            try:
                function(argument)
            except Exception as error:
                self._fail(error)

        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(guarded)

    def _fail(self, error: BaseException) -> None:
        if not self._stopping.is_set():
            self._cause_of_death = error
            self._stopping.set()


def shut_down(llm: Any, seconds: int = _SHUTDOWN_SECONDS) -> None:
    """`LLM.shutdown` joins the engine's processes, which never ends if one of them is stuck."""
    on_failure = partial(logger.warning, "TensorRT-LLM did not stop cleanly: %s")
    thread = start_thread("trtllm-shutdown", llm.shutdown, on_failure)
    thread.join(seconds)
    if thread.is_alive():
        logger.warning("TensorRT-LLM did not stop within %d s", seconds)
