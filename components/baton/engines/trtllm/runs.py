"""Requests as TensorRT-LLM sees them. A run is one `generate_async` call, for one choice."""

import dataclasses
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from baton.contract import ErrorKind, Failure, Request, TransferReport
from baton.engines.logits_processors import ProcessorInfo
from baton.engines.trtllm.cache_salts import PROBE_SALT, OnEnd
from baton.engines.trtllm.capabilities import Capabilities
from baton.engines.trtllm.kv_events import EventTranslator
from baton.engines.trtllm.library import Library
from baton.engines.trtllm.logits_processing import RequestLogitsProcessor
from baton.engines.trtllm.options import TrtllmOptions
from baton.engines.trtllm.sampling import guide_keywords, sampling_keywords


class RequestFailed(Exception):
    """Ends one request. Any other error from the engine means that it is dead."""

    def __init__(self, kind: ErrorKind, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(kind, message)


class Progress:
    """When TensorRT-LLM last showed progress, for the worker's watchdog."""

    def __init__(self, transfer_timeout_ms: int | None) -> None:
        # An engine that waits for a KV transfer, or for the blocks of one, is silent this long.
        self._grace_seconds = (transfer_timeout_ms or 0) / 1000
        self._recorded_at = time.monotonic()

    def record(self) -> None:
        """The engine has answered, has run an iteration, or has been given work while idle."""
        self._recorded_at = time.monotonic()

    def value(self) -> int | None:
        """As `Engine.progress`, for an engine with open requests."""
        recorded_at = self._recorded_at
        if time.monotonic() - recorded_at < self._grace_seconds:
            return None
        return int(recorded_at * 1000)


@dataclass
class Run:
    """Only one task may step a run at a time."""

    handle: Any
    logits_processor: RequestLogitsProcessor
    request_error: type[Exception]
    stopping: threading.Event
    progress: Progress
    on_end: OnEnd | None
    has_output: bool = False

    @property
    def output(self) -> Any:
        """The engine updates this in place; its lists are cumulative."""
        return self.handle.outputs[0]

    async def step(self) -> None:
        """Wait for the engine's next response, which may add any number of tokens, or none."""
        try:
            await anext(self.handle)
        # The handle asserts on its own bookkeeping, such as its count of logprobs.
        except (self.request_error, AssertionError) as error:
            # A guide is compiled only when the request is scheduled.
            if self.logits_processor.info.sampling.guide is not None and not self.has_output:
                raise RequestFailed(
                    "invalid_request", f"the guided request failed: {error}"
                ) from None
            raise RequestFailed("internal", f"TensorRT-LLM failed the request: {error}") from None
        self.progress.record()
        if (failure := self.logits_processor.failure()) is not None:
            raise RequestFailed("internal", f"a logits processor failed: {failure}")
        reason = self.output.finish_reason
        if self.handle.finished and reason not in ("stop", "length", "not_finished"):
            raise RequestFailed("internal", f"TensorRT-LLM ended the request as {reason}")
        self.has_output = bool(self.output.token_ids)

    async def first_output(self) -> None:
        while not self.has_output:
            if self.handle.finished:
                raise RequestFailed("internal", "TensorRT-LLM ended the request without a token")
            await self.step()

    async def begin(self) -> Self:
        """Wait for the first output, or leave nothing running."""
        try:
            await self.first_output()
        except BaseException:
            self.abort()
            raise
        return self

    def abort(self) -> None:
        """Every run ends with this call. The engine would go on generating without a reader."""
        on_end, self.on_end = self.on_end, None
        if on_end is not None:
            on_end(self.has_output)
        if not self.handle.finished and not self.stopping.is_set():
            self.handle.abort()

    def queue_seconds(self) -> float | None:
        timing = getattr(self.output.request_perf_metrics, "timing_metrics", None)
        if timing is None or timing.first_scheduled_time < timing.arrival_time:
            return None
        return float((timing.first_scheduled_time - timing.arrival_time).total_seconds())

    def transfer_report(self, transport: str) -> TransferReport:
        """TensorRT-LLM names its transceiver, but not the path that this takes."""
        timing = getattr(self.output.request_perf_metrics, "timing_metrics", None)
        if timing is None or timing.kv_cache_transfer_end <= timing.kv_cache_transfer_start:
            return TransferReport("ok", transport=transport)
        duration = timing.kv_cache_transfer_end - timing.kv_cache_transfer_start
        num_bytes = timing.kv_cache_size or None
        return TransferReport("ok", num_bytes, duration.total_seconds(), transport)


class RunLauncher:
    """Use it on the event loop only: a handle made elsewhere cannot be awaited."""

    def __init__(
        self,
        library: Library,
        llm: Any,
        capabilities: Capabilities,
        events: EventTranslator,
        options: TrtllmOptions,
        progress: Progress,
    ) -> None:
        self._progress = progress
        self._library = library
        self._stopping = threading.Event()
        self._llm = llm
        self._capabilities = capabilities
        self._events = events
        self._factory_names = options.logits_processors
        self._times_requests = options.time_requests and llm.args.enable_iter_perf_stats
        self._failures = tempfile.TemporaryDirectory(prefix="baton-", ignore_cleanup_errors=True)

    def launch(
        self,
        request: Request,
        max_tokens: int,
        *,
        choice: int = 0,
        output_ids: tuple[int, ...] = (),
        handoff_params: Any = None,
        discarded: bool = False,
        inputs: dict[str, Any] | None = None,
        embeddings: dict[str, Any] | None = None,
    ) -> Run:
        """Start one choice. `output_ids` are its tokens so far, which the run continues.

        `inputs` stand for all the tokens if there are images, and `embeddings` are an encoder's.
        """
        if embeddings is not None:
            whole = self._library.DisaggregatedParams(request_type="context_and_generation")
            handoff_params = dataclasses.replace(handoff_params or whole, **embeddings)
        logits_processor = RequestLogitsProcessor(
            ProcessorInfo(str(self._llm.args.model), request.sampling, choice),
            request.stopping,
            len(request.prompt),
            () if request.probe or discarded else self._factory_names,
            Path(self._failures.name, uuid.uuid4().hex),
            request.resumed_tokens,
        )
        keywords = self._call_keywords(request, handoff_params)
        is_timed = self._times_requests and not (request.probe or discarded)
        try:
            params = self._sampling_params(request, max_tokens, logits_processor, is_timed)
            handle = self._llm.generate_async(
                inputs or [*request.prompt, *output_ids], params, **keywords
            )
        except (self._library.RequestError, ValueError, NotImplementedError) as error:
            raise RequestFailed("invalid_request", str(error)) from None
        on_end = self._events.expect(request.prompt, keywords["cache_salt"], request.dp_rank)
        request_error = self._library.RequestError
        return Run(handle, logits_processor, request_error, self._stopping, self._progress, on_end)

    def close(self) -> None:
        """From any thread. No run is aborted after this: a send to a dead engine can block."""
        self._stopping.set()
        self._failures.cleanup()

    def _sampling_params(
        self,
        request: Request,
        max_tokens: int,
        logits_processor: RequestLogitsProcessor,
        is_timed: bool,
    ) -> Any:
        """A new object each time, because the engine changes it."""
        keywords = sampling_keywords(request, logits_processor.info.choice)
        if (guide := request.sampling.guide) is not None:
            keywords["guided_decoding"] = self._library.GuidedDecodingParams(
                **guide_keywords(guide)
            )
        return self._library.SamplingParams(
            max_tokens=max_tokens,
            add_special_tokens=False,  # a prompt that is passed as text has them already
            logits_processor=logits_processor if logits_processor.needed else None,
            return_perf_metrics=is_timed,
            **keywords,
        )

    def _call_keywords(self, request: Request, handoff_params: Any) -> dict[str, Any]:
        library = self._library
        if handoff_params is None and self._capabilities.transfers:
            handoff_params = library.DisaggregatedParams(request_type="context_and_generation")
        keywords = {
            "streaming": request.phase != "prefill",
            "disaggregated_params": handoff_params,
            "cache_salt": PROBE_SALT if request.probe else request.cache_salt or None,
            "trace_headers": dict(request.trace_headers) or None,
        }
        if request.dp_rank is not None and self._capabilities.data_parallel_size > 1:
            keywords["scheduling_params"] = library.SchedulingParams(
                attention_dp_rank=request.dp_rank, attention_dp_relax=False
            )
        if library.takes_priority:
            keywords["priority"] = 1.0 if request.probe else request.priority
        return keywords
