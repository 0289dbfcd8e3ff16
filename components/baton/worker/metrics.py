"""A worker's Prometheus series. See docs/metrics.md."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.contract import EngineClient, OutputBatch, TransferOutcome, TransferReport

_TRANSFER_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class WorkerMetrics:
    def __init__(self, client: EngineClient, model: str) -> None:
        self._model = model
        self._native = ""
        self._registry = registry = CollectorRegistry()
        registry.register(_LoadCollector(client, model))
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
        self._transfer_seconds = Histogram(
            "baton_kv_transfer_seconds",
            "How long a pull of KV cache took.",
            ["model"],
            buckets=_TRANSFER_SECONDS,
            registry=registry,
        ).labels(model)
        client.add_listener(self._observe)

    def count_transfer(self, report: TransferReport) -> None:
        self._transfers.labels(self._model, report.outcome).inc()
        if report.num_bytes is not None:
            self._transfer_bytes.inc(report.num_bytes)
        if report.seconds is not None:
            self._transfer_seconds.observe(report.seconds)

    def render(self) -> str:
        """Dynamo calls this from a thread of its own at each scrape."""
        return generate_latest(self._registry).decode() + self._native

    def _observe(self, batch: OutputBatch) -> None:
        for report in batch.transfers:
            self.count_transfer(report)
        if batch.native_metrics is not None:
            self._native = batch.native_metrics


class _LoadCollector(Collector):
    """Reads the engine's latest snapshot at a scrape, so that a step pays nothing for metrics."""

    def __init__(self, client: EngineClient, model: str) -> None:
        self._client = client
        self._model = model

    def collect(self) -> Iterator[Metric]:
        load, dropped = self._client.load, self._client.dropped_frames
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield self._split(gauge, "baton_kv_blocks", "Blocks of the KV pool.", "state", load.blocks)
        yield self._split(gauge, "baton_requests", "Open requests.", "state", load.requests)
        yield self._split(
            counter, "baton_prompt_tokens", "Prompt tokens served.", "source", load.prompt_tokens
        )
        yield self._split(
            counter,
            "baton_dropped_frames",
            "Engine output that no request was waiting for.",
            "reason",
            {"duplicate": dropped["duplicate"], "late": dropped["late"]},
        )
        generated = counter("baton_generated_tokens", "Tokens generated.", labels=["model"])
        generated.add_metric([self._model], load.generated_tokens)
        yield generated

    def _split(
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
