"""Replay of a recorded trace, scaled in time and length."""

from dataclasses import dataclass
from pathlib import Path

from baton.bench.workloads.trace_file import Row, read_trace
from baton.bench.workloads.workload import RequestSpec, Segment
from baton.errors import BatonError


@dataclass(frozen=True, kw_only=True)
class Replay:
    trace: Path
    requests: int | None = None  # the file's first rows; None is all of them
    time_scale: float = 1.0
    time_unit: str | None = None
    length_scale: float = 1.0
    output_scale: float | None = None  # None follows `length_scale`
    max_input_tokens: int | None = None
    hash_tokens: int = 512

    def sample(self, seed: int) -> list[RequestSpec]:
        """Nothing is random, so the seed has no effect."""
        rows = read_trace(self.trace, self.requests, self.time_unit)
        output_scale = self.output_scale or self.length_scale
        return [
            RequestSpec(
                self._prompt(row, index),
                max(1, round(row.output_tokens * output_scale)),
                arrival=row.seconds * self.time_scale,
            )
            for index, row in enumerate(rows)
        ]

    def _prompt(self, row: Row, index: int) -> tuple[Segment, ...]:
        """Blocks are scaled with the prompt, so that the same share of it is a known prefix."""
        if len(row.hash_ids) > row.input_tokens // self.hash_tokens + 1:
            raise BatonError(
                f"{self.trace}:{row.line}: {len(row.hash_ids)} hash ids are too many for "
                f"{row.input_tokens} tokens in blocks of {self.hash_tokens}; "
                "give the trace's block size with --hash-tokens"
            )
        length = max(1, round(row.input_tokens * self.length_scale))
        length = min(length, self.max_input_tokens or length)
        segments, start = [], 0
        for count, hash_id in enumerate(row.hash_ids, start=1):
            end = min(length, round(count * self.hash_tokens * self.length_scale))
            if end > start:
                segments.append(Segment(f"block {hash_id}", end - start))
                start = end
        if start < length:
            segments.append(Segment(f"row {index}", length - start))
        return tuple(segments)
