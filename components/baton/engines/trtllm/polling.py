"""Reads TensorRT-LLM's statistics or KV events on a thread, since each call blocks."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from baton.cause_log import CauseLog
from baton.contract.background import OnFailure, start_thread

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1
STALL_SECONDS = 60


class Poller:
    """`fetch` consumes what it returns, so there is one poller for each of the engine's calls."""

    def __init__(
        self,
        subject: str,
        fetch: Callable[[], list[Any]],
        deliver: Callable[[list[Any]], None],
        busy_seconds: float,
    ) -> None:
        # All that the engine had recorded by this time has been delivered.
        self.read_until = 0.0
        self._subject = subject
        self._asked_at: float | None = None  # of the open call; None once its stall is logged
        self._fetch = fetch
        self._deliver = deliver
        self._busy_seconds = busy_seconds
        self._causes = CauseLog(logger, f"TensorRT-LLM gave no {subject}; it is asked again: %s")

    def start(
        self, is_busy: Callable[[], bool], stopping: threading.Event, on_failure: OnFailure
    ) -> None:
        start_thread("trtllm-poll", lambda: self._run(is_busy, stopping), on_failure)

    def warn_if_stalled(self) -> None:
        """Requests do not depend on these calls, so a stall is no reason to end the worker."""
        asked_at = self._asked_at
        if asked_at is not None and time.monotonic() - asked_at > STALL_SECONDS:
            self._asked_at = None
            logger.warning(
                "TensorRT-LLM has not answered a call for its %s in %s s, so they are out of date",
                self._subject,
                STALL_SECONDS,
            )

    def _run(self, is_busy: Callable[[], bool], stopping: threading.Event) -> None:
        while not stopping.is_set():
            began, found = time.monotonic(), None
            self._asked_at = began
            try:
                found = self._fetch()
            # A busy engine can miss the call's deadline. A dead one fails its health checks.
            except Exception as error:
                if not stopping.is_set():
                    self._causes.note(f"{type(error).__name__}: {error}")
            else:
                if found:
                    self._deliver(found)
                self.read_until = began
            self._asked_at = None
            stopping.wait(self._busy_seconds if found or is_busy() else _IDLE_SECONDS)
