"""What the scheduler asks of the model, and what comes back. No tensors."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from baton.contract import Failure, Logprobs
from baton.engines.builtin.core.sequence import Sequence


class Chunk(NamedTuple):
    """Compute a sequence's tokens from `start` to `end`, then draw a token for each of `draws`."""

    sequence: Sequence
    start: int
    end: int
    draws: tuple[Sequence, ...]
    fed_from: int | None  # the previous step's draw that is this chunk's one token


@dataclass
class Step:
    chunks: list[Chunk] = field(default_factory=list)  # those of one token first
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to) blocks, done first


class SampledToken(NamedTuple):
    token_id: int
    logprobs: Logprobs | None = None
    failure: Failure | None = None  # then the token means nothing


class Launched(Protocol):
    def wait(self) -> list[SampledToken]:
        """One result for each draw, in order. All the step's writes are then complete."""


class Runner(Protocol):
    def launch(self, step: Step) -> Launched: ...
