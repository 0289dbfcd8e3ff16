"""What is left of a step while it is being filled."""

import contextlib
from collections.abc import Iterable, Iterator

from baton.arithmetic import ceil_div
from baton.engines.builtin.core.sequence import Sequence

_BACKLOG_STEPS = 32  # a step beside streams takes at least this part of the tokens that wait
_TOKENS_PER_STREAM = 12  # each further step reads every stream's KV cache again


class StepBudget:
    """A number of tokens. `PauseLimit` adds a time."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    @property
    def has_room(self) -> bool:
        return self.spare_chunk(0) > 0

    def spare_decodes(self, context: int) -> int:
        """How many more single tokens fit, each after that many others."""
        return max(self.tokens, 0)

    def spend_decodes(self, count: int, context: int) -> None:
        """`context` is that of all of them together."""
        self.tokens -= count

    def spare_chunk(self, start: int) -> int:
        """How many tokens of a prompt fit, from that position on."""
        return max(self.tokens, 0)

    def spend_chunk(self, start: int, count: int) -> None:
        self.tokens -= count

    def begin_stream(self) -> None:
        """A prompt ends in this step, so somebody waits for its token."""

    @contextlib.contextmanager
    def half_withheld(self) -> Iterator[None]:
        withheld = ceil_div(self.tokens, 2)
        self.tokens -= withheld
        yield
        self.tokens += withheld


def short_step_tokens(unit: int, num_streams: int, unscheduled: Iterable[Sequence]) -> int:
    """Short steps spare streams a pause, and longer ones keep the queue from growing."""
    backlog = sum(sequence.num_new_tokens for sequence in unscheduled)
    wanted = max(num_streams * _TOKENS_PER_STREAM, backlog // _BACKLOG_STEPS)
    return ceil_div(wanted, unit) * unit
