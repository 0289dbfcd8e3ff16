"""What the scheduler asks of the executor, and what comes back."""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from baton.contract import Failure, Logprobs
from baton.engines.builtin.core.sequence import Sequence


# The options make a step quicker to send to other ranks.
class ScheduledSequence(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One sequence's part of a step: consecutive tokens whose KV cache is to be computed."""

    seq_id: int
    token_ids: list[int]
    start: int  # the position of the first of them
    block_table: list[int]  # the blocks that hold the positions up to `end`
    num_logits: int = 0  # for how many of its last tokens
    child_ids: tuple[int, ...] = ()  # other choices, which sample from the same logits
    # Its one token is a placeholder for the token that the previous step is still sampling.
    input_pending: bool = False
    # For prompt logprobs: the token that follows each of its first tokens in the prompt.
    scored_ids: tuple[int, ...] = ()
    num_drafts: int = 0  # how many of its last tokens are guesses

    @property
    def is_prefill(self) -> bool:
        return len(self.token_ids) - self.num_drafts > 1

    @property
    def draft_ids(self) -> list[int]:
        return self.token_ids[len(self.token_ids) - self.num_drafts :]

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class SchedulerOutput(Struct, frozen=True):
    """One step. It is plain data, so it can be encoded and sent to another process."""

    sequences: list[ScheduledSequence] = []  # prefills come last
    blocks_to_copy: list[tuple[int, int]] = []  # (source, target), before the forward pass


class SampledToken(Struct, frozen=True):
    token_id: int
    logprobs: Logprobs | None = None
    failure: Failure | None = None  # if set, the token means nothing


# By sequence id, its `scored_ids` with their logprobs, and then sampled tokens for consecutive
# positions. The first of those follows the first row of logits.
ModelOutput = dict[int, list[SampledToken]]


class PendingOutput(Protocol):
    def wait(self) -> ModelOutput:
        """When this returns, all of the step's writes to the KV cache are complete."""


class Executor(Protocol):
    def execute(self, step: SchedulerOutput, sequences: Mapping[int, Sequence]) -> PendingOutput:
        """Launch a step. `sequences` supplies their sampling state and image embeddings, by id."""
