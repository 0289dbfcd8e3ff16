"""A worker of one size: its limits, and how long its steps and its pulls take. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.planner.collectives import Collectives
from baton.planner.profile import Profile


@dataclass(frozen=True)
class WorkerType:
    profile: Profile
    num_kv_blocks: int  # each rank holds its heads of every block
    max_batch_size: int
    collectives: Collectives | None = None

    @property
    def max_request_tokens(self) -> int:
        engine = self.profile.engine
        return min(engine.max_seq_len, self.num_kv_blocks * engine.layout.block_size)

    def step_seconds(
        self,
        streams: int,
        cached_tokens: int,
        chunks: Sequence[tuple[int, int]] = (),
        sustained: bool = False,
    ) -> float:
        """The arguments are those of `StepTimes.step`."""
        seconds = self.profile.times.step(streams, cached_tokens, chunks, sustained)
        if self.collectives is None:
            return seconds
        tokens = streams + sum(end - start for start, end in chunks)
        return seconds + self.collectives.step_seconds(tokens, streams + len(chunks))

    def pulled_bytes_per_token(self, source_size: int) -> float:
        """Over the busiest link. Each rank has its own, and they all pull side by side."""
        size = self.profile.size
        received_heads = max(self.profile.engine.layout.kv_heads // size, 1)
        sent_heads = received_heads * size / source_size
        return max(received_heads, sent_heads) * self.profile.head_bytes_per_token
