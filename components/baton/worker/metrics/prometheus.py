"""A worker's Prometheus series. See docs/reference/metrics.md."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.contract import EngineClient, OutputBatch, Request, TransferOutcome, TransferReport
from baton.settings.worker import Role
from baton.worker.metrics.histogram import Histogram
from baton.worker.metrics.request_timer import RequestTimer
from baton.worker.metrics.transports import TransportMonitor

# 1 ms to 70 s. Fine enough that a percentile can be held against a limit.
_SECONDS = tuple(round(n * 10.0**power, 4) for power in range(-3, 2) for n in (1, 1.5, 2, 3, 5, 7))
_SIZES = tuple(2**power for power in range(12))
_TOTALS = {
    "preemptions": ("baton_preemptions", "Sequences that lost their blocks to make room."),
    "evictions": ("baton_kv_evicted_blocks", "Cached blocks evicted to make room."),
    "expired_leases": ("baton_kv_expired_leases", "Leases that nobody renewed or released."),
    "image_fallbacks": ("baton_image_fallbacks", "Images that no encode worker supplied."),
}


class WorkerMetrics:
    def __init__(self, client: EngineClient, model: str, log_requests: bool = False) -> None:
        self._model = model
        self._log_requests = log_requests
        self._native = ""
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        self._load = _LoadCollector(client, model)
        registry.register(self._load)
        self._transfers = Counter(
            "baton_kv_transfers",
            "Handoffs that this worker received, by how they ended.",
            ["model", "outcome"],
            registry=registry,
        )
        for outcome in get_args(TransferOutcome):
            self._transfers.labels(model, outcome)
        self._transfer_bytes = Counter(
            "baton_kv_transfer_bytes",
            "KV cache that this worker pulled.",
            ["model"],
            registry=registry,
        ).labels(model)
        self._transports = TransportMonitor(model, registry)
        histogram = self._histogram
        self._transfer_seconds = histogram("kv_transfer_seconds", "One pull of KV cache.")
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to a token.")
        self._between_tokens = histogram("inter_token_latency_seconds", "From token to token.")
        self._queue_seconds = histogram("queue_time_seconds", "From arrival to holding blocks.")
        self._step_seconds = histogram("step_time_seconds", "One pass of the model.")
        self._batch_size = histogram("batch_size", "Sequences in one pass of the model.", _SIZES)
        client.add_listener(self._observe)
        client.watch_requests(self._timer_for)

    def count_transfer(self, report: TransferReport) -> None:
        self._transfers.labels(self._model, report.outcome).inc()
        self._transports.observe(report)
        if report.num_bytes is not None:
            self._transfer_bytes.inc(report.num_bytes)
        if report.seconds is not None:
            self._transfer_seconds.observe(report.seconds)

    def count_image_fallbacks(self, count: int) -> None:
        self._load.own_totals["image_fallbacks"] += count

    def show_role(self, role: Role) -> None:
        self._load.roles = {role: 1}

    def render(self) -> str:
        """Dynamo calls this from a thread of its own at each scrape."""
        return generate_latest(self._registry).decode() + self._native

    def _histogram(self, name: str, text: str, bounds: tuple[float, ...] = _SECONDS) -> Histogram:
        histogram = Histogram(f"baton_{name}", text, self._model, bounds)
        self._registry.register(histogram)
        return histogram

    def _timer_for(self, request: Request) -> RequestTimer | None:
        if request.probe:
            return None
        return RequestTimer(request, self._first_token, self._between_tokens, self._log_requests)

    def _observe(self, batch: OutputBatch) -> None:
        for step in batch.steps:
            self._step_seconds.observe(step.seconds)
            self._batch_size.observe(step.batch_size)
        for seconds in batch.queue_seconds:
            self._queue_seconds.observe(seconds)
        for report in batch.transfers:
            self.count_transfer(report)
        if batch.native_metrics is not None:
            self._native = batch.native_metrics


class _LoadCollector(Collector):
    """Reads the engine's latest snapshot at a scrape, so that a step pays nothing for metrics."""

    def __init__(self, client: EngineClient, model: str) -> None:
        self._client = client
        self._model = model
        self.roles: dict[Role, int] = {}
        self.own_totals = dict.fromkeys(_TOTALS, 0)  # counted by the worker, not the engine

    def collect(self) -> Iterator[Metric]:
        load, dropped = self._client.load, self._client.dropped_frames
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield self._by_label(gauge, "baton_role", "The role of the moment.", "role", self.roles)
        yield self._by_label(
            gauge, "baton_kv_blocks", "Blocks of the KV pool.", "state", load.blocks
        )
        yield self._by_label(gauge, "baton_requests", "Open requests.", "state", load.requests)
        yield self._by_label(
            counter, "baton_prompt_tokens", "Prompt tokens served.", "source", load.prompt_tokens
        )
        yield self._by_label(
            counter,
            "baton_dropped_frames",
            "Engine output that no request was waiting for.",
            "reason",
            {"duplicate": dropped["duplicate"], "late": dropped["late"]},
        )
        if load.images:
            yield self._by_label(counter, "baton_images", "Images served.", "source", load.images)
        if drafts := load.speculative_tokens:
            yield self._by_label(
                counter, "baton_speculative_tokens", "Drafted tokens.", "outcome", drafts
            )
        if blocks := load.host_blocks:
            yield self._by_label(
                gauge, "baton_kv_host_cache_blocks", "Blocks of the host cache.", "state", blocks
            )
        if copies := load.host_copies:
            text = "Blocks copied to and from the host cache."
            yield self._by_label(counter, "baton_kv_host_blocks", text, "direction", copies)
        yield self._counter("baton_generated_tokens", "Tokens generated.", load.generated_tokens)
        for key, value in load.totals.items():
            yield self._counter(*_TOTALS[key], value + self.own_totals[key])

    def _counter(self, name: str, description: str, value: int) -> Metric:
        family = CounterMetricFamily(name, description, labels=["model"])
        family.add_metric([self._model], value)
        return family

    def _by_label(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        description: str,
        label: str,
        values: Mapping[Any, int],
    ) -> Metric:
        family = kind(name, description, labels=["model", label])
        for key, value in values.items():
            family.add_metric([self._model, key], value)
        return family
