"""The interface through which KV cache comes from outside the block pool."""

from collections.abc import Callable
from typing import Protocol

from baton.engines.builtin.core.sequence import Sequence

LoadCallback = Callable[[bool], None]  # takes whether the load succeeded


class KVSource(Protocol):
    """The scheduler asks each source when it admits a sequence, and computes what none supplies."""

    def num_matched_tokens(self, sequence: Sequence, start: int) -> int | None:
        """How many tokens it can supply from position `start`, where the cached prefix ends.

        None means that it has no part in this sequence. It must leave out the last of
        `sequence.token_ids`, because the next token is sampled from that one's logits.
        """

    def load(self, sequence: Sequence, start: int, end: int, on_done: LoadCallback) -> None:
        """Begin to write those tokens into the sequence's blocks.

        Call `on_done` later, on the engine's thread. After a failure the sequence is admitted
        again, so stop matching it. The sequence may finish first, so hold the blocks in the pool
        for as long as anything can write to them.
        """
