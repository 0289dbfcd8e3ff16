"""When to start a failed process again, and when to give up. Pure."""

MAX_RESTARTS = 5
STABLE_SECONDS = 10


class Backoff:
    def __init__(self) -> None:
        self._failures = 0

    def after_failure(self, served_seconds: float) -> float | None:
        """Seconds to wait before the next start, or None in a crash loop."""
        if served_seconds >= STABLE_SECONDS:
            self._failures = 0
        self._failures += 1
        return None if self._failures > MAX_RESTARTS else 2.0 ** (self._failures - 2)
