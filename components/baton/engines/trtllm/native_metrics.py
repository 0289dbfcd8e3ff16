"""The series of TensorRT-LLM's own `MetricsCollector`, all under a `trtllm_` prefix."""

import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import REGISTRY, Metric, generate_latest

from baton.engines.trtllm.library import Library

logger = logging.getLogger(__name__)

_PREFIX = "trtllm_"
_registry_lock = threading.Lock()


class NativeMetrics:
    def __init__(self, library: Library, model: str) -> None:
        # It can only register globally, where a second engine of this process would collide.
        with _registry_lock:
            before = set(REGISTRY._collector_to_names)
            collector = library.MetricsCollector({"model_name": model, "engine_type": "trtllm"})
            self._series = [
                series for series in REGISTRY._collector_to_names if series not in before
            ]
            for series in self._series:
                REGISTRY.unregister(series)
        self._log_request = (
            getattr(collector, "log_request_metrics_dict", None) or collector.log_metrics_dict
        )
        self._log_iteration = getattr(collector, "log_iteration_stats", None)
        self._changed = True
        self._has_failed = False

    def record_request(self, metrics: dict[Any, Any]) -> None:
        self._record(self._log_request, metrics)

    def record_iteration(self, stats: dict[str, Any]) -> None:
        if self._log_iteration is not None:
            self._record(self._log_iteration, stats)

    def text_if_changed(self) -> str | None:
        changed, self._changed = self._changed, False
        return generate_latest(self).decode() if changed else None

    def collect(self) -> Iterator[Metric]:
        for series in self._series:
            for family in series.collect():
                if not family.name.startswith(_PREFIX):
                    family.name = _PREFIX + family.name
                    family.samples = [s._replace(name=_PREFIX + s.name) for s in family.samples]
                yield family

    def _record(self, log: Callable[[Any], None], values: dict[Any, Any]) -> None:
        self._changed = True
        try:
            log(values)
        except Exception:  # a failed metric must not fail the request
            if not self._has_failed:
                logger.exception("TensorRT-LLM's metrics collector failed")
            self._has_failed = True
