"""Decides which drafted tokens are worth a row in a step, and which of them are accepted."""

from collections import Counter
from dataclasses import dataclass, field

from baton.engines.builtin.core.drafter import Draft, Drafter
from baton.engines.builtin.core.sequence import Sequence
from baton.engines.builtin.core.step import SampledToken

_KEYS_PER_ROW = 1000  # attention to this many costs about as much as a row's matrix products
# A step with drafts cannot overlap with its neighbours, which costs about this share of its time.
_OVERLAP_SHARE = 0.25
# Looking for drafts takes the host's time. If a large batch has none, it rests a step for each
# that many streams.
_STREAMS_PER_REST, _MAX_REST = 4, 16


@dataclass
class Speculator:
    """A draft gets a row if its chance of saving a token's time outweighs the row's own time."""

    drafter: Drafter
    max_tokens: int  # for one sequence
    max_rows: int  # for all the drafts of a step
    fixed_rows: float  # as many rows take as long as what every step pays: reading the weights
    overlaps: bool
    _tokens_per_row: float = field(default=0.0, init=False)  # that the last step gave for its time
    _resting_steps: int = field(default=0, init=False)

    def prepare(self, sequence: Sequence) -> Draft:
        """Its draft, which stands until its next token."""
        if sequence.draft is None:
            sequence.draft = Draft([], [])
            if count := self._most_tokens(sequence):
                token_ids, chances = self.drafter.propose(sequence, count)
                price = self._price(sequence)
                count = sum(chance > price for chance in chances)
                sequence.draft = Draft(token_ids[:count], chances[:count])
        return sequence.draft

    def plan(self, streams: list[Sequence], budget: int) -> dict[Sequence, list[int]]:
        """The drafts for a step in which each of `streams` has one token."""
        if self._resting_steps:
            self._resting_steps -= 1
            return {}
        drafts = self._best_drafts(streams, budget)
        if not drafts:
            self._resting_steps = min(len(streams) // _STREAMS_PER_REST, _MAX_REST)
        return drafts

    def _best_drafts(self, streams: list[Sequence], budget: int) -> dict[Sequence, list[int]]:
        self._tokens_per_row = len(streams) / (self.fixed_rows + sum(map(_rows_worth, streams)))
        offers: list[tuple[float, Sequence]] = []
        for sequence in streams:
            if chances := self.prepare(sequence).chances:
                if sequence.group.guided:
                    chances = chances[: len(sequence.draft_masks)]
                price = self._price(sequence)
                offers += [(chance - price, sequence) for chance in chances if chance > price]
        offers.sort(key=lambda offer: offer[0], reverse=True)
        del offers[min(budget, self.max_rows) :]
        would_overlap = self.overlaps and not any(seq.group.needs_output_ids for seq in streams)
        if would_overlap and sum(gain for gain, _ in offers) < _OVERLAP_SHARE * len(streams):
            return {}
        counts = Counter(sequence for _, sequence in offers)
        return {seq: self.prepare(seq).token_ids[:count] for seq, count in counts.items()}

    def _most_tokens(self, sequence: Sequence) -> int:
        num_generated = len(sequence.token_ids) - sequence.group.prompt_len
        # A user's processor may keep state, so it must see only the tokens that are drawn.
        if not num_generated or sequence.processors or sequence.group.request.probe:
            return 0
        return min(self.max_tokens, sequence.group.max_tokens - num_generated - 1)

    def _price(self, sequence: Sequence) -> float:
        """The tokens that the step would give in the time of one more row of this sequence."""
        return self._tokens_per_row * _rows_worth(sequence)


def _rows_worth(sequence: Sequence) -> float:
    return 1 + len(sequence.token_ids) / _KEYS_PER_ROW


def count_accepted(draft_ids: list[int], sampled: list[SampledToken]) -> int:
    """A draft is accepted if it is the token that was drawn in its place.

    A row that failed is left for a step of its own, since the answer may end before it.
    """
    for index, token_id in enumerate(draft_ids):
        drawn, following = sampled[index : index + 2]
        if drawn.token_id != token_id or drawn.failure or following.failure:
            return index
    return len(draft_ids)
