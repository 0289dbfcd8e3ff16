from prometheus_client import Counter, Gauge

from .._fake.release import LEGACY


class MetricsCollector:
    """Registers globally, so a second one raises."""

    def __init__(self, labels):
        prefix = "" if LEGACY else "trtllm_"
        self._labels = labels
        self._successes = Counter(f"{prefix}request_success", "", [*labels, "finished_reason"])
        if not LEGACY:
            self._used = Gauge("trtllm_kv_cache_used_blocks", "", [*labels])

    def _log_request(self, metrics_dict):
        if reason := metrics_dict.get("finished_reason"):
            self._successes.labels(**self._labels, finished_reason=reason).inc()

    if LEGACY:
        log_metrics_dict = _log_request
    else:
        log_request_metrics_dict = _log_request

        def log_iteration_stats(self, iteration_stats):
            self._used.labels(**self._labels).set(iteration_stats["kvCacheStats"]["usedNumBlocks"])
