"""What the ranks of a worker add to a step by exchanging tensors: a model, not measured. Pure."""

from dataclasses import dataclass

from baton.bench.engine.results import Share
from baton.planner.profile import VALUE_BYTES

MAX_GATHERED_BYTES = 2**22  # the engine's own, whose module would load torch


@dataclass(frozen=True)
class Interconnect:
    """Between the ranks of one worker."""

    latency_seconds: float
    bytes_per_second: float  # that one rank receives

    def seconds(self, received_bytes: float) -> float:
        return self.latency_seconds + received_bytes / self.bytes_per_second


@dataclass(frozen=True)
class Collectives:
    """None of them overlaps with computing, since each layer waits for the sum before it."""

    interconnect: Interconnect
    size: int
    share: Share
    exact: bool

    def step_seconds(self, tokens: int, logit_rows: int) -> float:
        share, value_bytes = self.share, VALUE_BYTES[self.share.dtype]
        states = tokens * share.hidden_size * value_bytes
        logits = logit_rows * share.vocab_size * value_bytes / self.size
        embeddings = self._all_reduce(states)
        layer_sum = self._ordered_sum(states) if self.exact else self._all_reduce(states)
        return embeddings + 2 * share.layers * layer_sum + self._exchange(logits)

    def _ordered_sum(self, num_bytes: int) -> float:
        if num_bytes * self.size <= MAX_GATHERED_BYTES:
            return self._exchange(num_bytes)
        return 2 * self._exchange(num_bytes / self.size)

    def _all_reduce(self, num_bytes: int) -> float:
        return self._exchange(2 * num_bytes / self.size)

    def _exchange(self, bytes_from_each: float) -> float:
        return self.interconnect.seconds((self.size - 1) * bytes_from_each)
