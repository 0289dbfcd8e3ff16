"""The measured result of one request. Times are in seconds from the start of the run."""

import itertools
from typing import Any

import msgspec


class Outcome(msgspec.Struct, kw_only=True):
    index: int  # of its request in the workload
    due: float  # when it should have gone out; every latency counts from here
    sent: float
    ended: float = 0.0
    chunks: list[tuple[float, int]] = []  # when tokens came, and how many
    # The next three are the server's own counts, or None if it gave none.
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    error: str | None = None
    nvext: dict[str, Any] | None = None  # what Dynamo adds on request, such as the workers used

    @property
    def streamed_tokens(self) -> int:
        return sum(tokens for _, tokens in self.chunks)

    @property
    def generated_tokens(self) -> int:
        return self.streamed_tokens if self.output_tokens is None else self.output_tokens

    @property
    def ttft(self) -> float:
        return self.chunks[0][0] - self.due

    @property
    def itls(self) -> list[float]:
        """The time before each token after the first chunk. A chunk's tokens share its wait."""
        itls = []
        for (before, _), (time, tokens) in itertools.pairwise(self.chunks):
            itls += [(time - before) / tokens] * tokens
        return itls

    @property
    def mean_itl(self) -> float | None:
        (first, in_first), (last, _) = self.chunks[0], self.chunks[-1]
        later = self.generated_tokens - in_first
        return (last - first) / later if len(self.chunks) > 1 and later > 0 else None

    @property
    def longest_pause(self) -> float | None:
        pauses = (time - before for (before, _), (time, _) in itertools.pairwise(self.chunks))
        return max(pauses, default=None)
