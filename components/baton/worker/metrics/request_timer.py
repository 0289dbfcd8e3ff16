"""One request's latencies as this worker sees them, and its line in the log."""

import logging
import time

from baton.contract import End, Frame, Request
from baton.worker.metrics.histogram import Histogram

logger = logging.getLogger(__name__)


class RequestTimer:
    """Call it with each of the request's frames."""

    def __init__(self, request: Request, first: Histogram, between: Histogram, log: bool) -> None:
        self._request = request
        self._first = first
        self._between = between
        self._log = log
        self._began = time.monotonic()
        self._first_seconds: float | None = None
        self._latest: dict[int, float] = {}  # by choice
        self._prompt_tokens = len(request.prompt)
        self._cached_tokens = self._output_tokens = 0

    def __call__(self, frame: Frame) -> None:
        now = time.monotonic()
        if isinstance(frame, End):
            if frame.ticket is not None:  # the ticket holds prefill's first token
                self._prompt_tokens = frame.ticket.prompt_tokens
                self._note_first(now, frame.ticket.cached_tokens)
            if self._log:
                self._log_end(frame, now)
        elif frame.token_ids:
            count = len(frame.token_ids)
            if (latest := self._latest.get(frame.choice)) is not None:
                self._between.observe((now - latest) / count, count)
            elif self._first_seconds is None:
                self._prompt_tokens += frame.added_tokens
                self._note_first(now, frame.cached_tokens)
            self._latest[frame.choice] = now
            self._output_tokens += count

    def _note_first(self, now: float, cached_tokens: int) -> None:
        self._first_seconds, self._cached_tokens = now - self._began, cached_tokens
        self._first.observe(self._first_seconds)

    def _log_end(self, end: End, now: float) -> None:
        """Only counts and times: even a failure's message may quote the client."""
        first = self._first_seconds
        outcome = end.failure.kind if end.failure else end.reason
        fields = {
            "phase": self._request.phase,
            "outcome": "handoff" if end.ticket else outcome,
            "prompt_tokens": self._prompt_tokens,
            "cached_tokens": self._cached_tokens,
            "output_tokens": self._output_tokens,
            "first_token_ms": None if first is None else round(first * 1000, 1),
            "total_ms": round((now - self._began) * 1000, 1),
        }
        logger.info(
            "Request %s ended: %s",
            end.request_id.partition(".")[0],  # without the number of the attempt
            " ".join(f"{name}={value}" for name, value in fields.items() if value is not None),
            extra={"fields": fields},
        )
