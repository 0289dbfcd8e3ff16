"""The transports that a worker's pulls take: named in its log and its metrics, and judged."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Gauge

from baton.contract import TransferReport
from baton.slow_transport import ADVICE, are_pulls_slow

logger = logging.getLogger(__name__)

_JUDGED_PULLS = 8  # so that one stall, or the first pull's handshake, is not taken for a slow link
_REPEAT_SECONDS = 600
_PATHS = {True: "direct", False: "staged", None: "unknown"}


class TransportMonitor:
    def __init__(
        self, model: str, registry: CollectorRegistry, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._model = model
        self._clock = clock
        self._gauge = Gauge(
            "baton_kv_transport",
            "1 for each transport that this worker has pulled KV cache over.",
            ["model", "transport", "path"],
            registry=registry,
        )
        self._named: set[tuple[str, bool | None]] = set()
        self._pulls: deque[tuple[int, float]] = deque(maxlen=_JUDGED_PULLS)
        self._warned_at = -math.inf

    def observe(self, report: TransferReport) -> None:
        if report.transport is not None:
            self._name(report.transport, report.is_direct)
        if report.num_bytes and report.seconds:
            self._pulls.append((report.num_bytes, report.seconds))
            self._judge_speed(report.transport or "their transport")

    def _name(self, transport: str, is_direct: bool | None) -> None:
        if (transport, is_direct) in self._named:
            return
        self._named.add((transport, is_direct))
        self._gauge.labels(self._model, transport, _PATHS[is_direct]).set(1)
        if is_direct is False:
            text = "Handoffs use %s, a slow transport: a processor copies each byte. %s"
            logger.warning(text, transport, ADVICE)
        else:
            logger.info("Handoffs use %s", transport)

    def _judge_speed(self, transport: str) -> None:
        if len(self._pulls) < _JUDGED_PULLS or self._clock() - self._warned_at < _REPEAT_SECONDS:
            return
        num_bytes, seconds = sorted(self._pulls, key=lambda pull: pull[1])[_JUDGED_PULLS // 2]
        if are_pulls_slow(1, num_bytes, seconds):
            self._warned_at = self._clock()
            logger.warning(
                "Handoffs are slow over %s: a pull takes %.0f ms, at %.0f MB/s. %s",
                *(transport, seconds * 1000, num_bytes / seconds / 1e6, ADVICE),
            )
