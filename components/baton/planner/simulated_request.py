"""One simulated request, and its latencies. Times are in seconds from the start."""

from dataclasses import dataclass

from baton.bench.workloads.workload import RequestSpec


@dataclass(slots=True, eq=False)
class SimulatedRequest:
    index: int
    spec: RequestSpec
    due: float
    tokens: int = 0
    first_at: float = 0
    last_at: float = 0
    longest_pause: float | None = None
    cached_tokens: int = 0

    @property
    def ttft(self) -> float:
        return self.first_at - self.due

    @property
    def mean_itl(self) -> float | None:
        return (self.last_at - self.first_at) / (self.tokens - 1) if self.tokens > 1 else None

    def receive(self, now: float, tokens: int = 1, pause: float | None = None) -> None:
        """When several tokens are given at once, `pause` is the longest gap before one."""
        if self.tokens:
            pause = now - self.last_at if pause is None else pause
            self.longest_pause = max(self.longest_pause or 0, pause)
        else:
            self.first_at = now
        self.tokens += tokens
        self.last_at = now
