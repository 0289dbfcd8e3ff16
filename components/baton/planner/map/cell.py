"""One model, prompt length and limit: what each side sustains, and which wins. Pure."""

from typing import Literal

import msgspec

from baton.bench.report.summary import LatencyLimits
from baton.planner.scenario import ClusterLayout

_MIN_GAIN = 1.1  # a smaller one is within the noise of the arrivals

Winner = Literal["split", "unsplit", "tie", "neither"]


class Side(msgspec.Struct, frozen=True):
    requests_per_gpu_second: float
    layout: ClusterLayout | None


class Cell(msgspec.Struct, frozen=True):
    model: str
    prompt_tokens: int
    limits: LatencyLimits
    split: Side
    unsplit: Side

    @property
    def rates(self) -> tuple[float, float]:
        return self.split.requests_per_gpu_second, self.unsplit.requests_per_gpu_second

    @property
    def winner(self) -> Winner:
        split, unsplit = self.rates
        if not (split or unsplit):
            return "neither"
        if max(split, unsplit) < min(split, unsplit) * _MIN_GAIN:
            return "tie"
        return "split" if split > unsplit else "unsplit"

    @property
    def verdict(self) -> str:
        if self.winner in ("tie", "neither"):
            return self.winner
        low, high = sorted(self.rates)
        return f"{self.winner} {high / low:,.2f}x" if low else f"{self.winner} only"
