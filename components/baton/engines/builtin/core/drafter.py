"""Guesses at a sequence's next tokens, which a step can verify together."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from baton.engines.builtin.core.sequence import Sequence

_MIN_MATCH, _MAX_MATCH = 2, 32
# A match of n tokens goes on with the chance n / (n + _DOUBT + recent misses).
_DOUBT = 3
_MISS_DECAY = 0.9  # with each token
_NUM_CHARACTERS = 0x110000


class Draft(NamedTuple):
    token_ids: list[int]
    chances: list[float]  # for each token, that it and all before it are accepted


class Drafter(Protocol):
    def propose(self, sequence: "Sequence", max_tokens: int) -> Draft:
        """What may follow `sequence.token_ids`, which only grow from one call to the next."""


class NgramDrafter:
    """It finds the longest earlier copy of a sequence's end, and proposes what followed there."""

    def __init__(self) -> None:
        self._matches: WeakKeyDictionary[Sequence, _Match] = WeakKeyDictionary()

    def propose(self, sequence: "Sequence", max_tokens: int) -> Draft:
        token_ids, draft = sequence.token_ids, Draft([], [])
        match = self._matches.get(sequence) or self._matches.setdefault(sequence, _Match())
        match.follow(token_ids)
        chance, period = 1.0, len(token_ids) - match.end
        for index in range(max_tokens if match.length else 0):
            chance *= (match.length + index) / (match.length + index + _DOUBT + match.misses)
            draft.token_ids.append(token_ids[match.end + index % period])
            draft.chances.append(chance)
        return draft


@dataclass
class _Match:
    text: str = ""  # a character for each token, since `str.rfind` is quick and needs no index
    end: int = 0
    length: int = 0  # 0 if there is no match
    misses: float = 0.0

    def follow(self, token_ids: list[int]) -> None:
        """A guess is held against the token that came, whether or not a step verified it."""
        new_ids = token_ids[len(self.text) :]
        self.misses *= _MISS_DECAY ** len(new_ids)
        for token_id in new_ids if self.length else ():
            if token_ids[self.end] != token_id:
                self.length, self.misses = 0, self.misses + 1
                break
            self.end, self.length = self.end + 1, self.length + 1
        self.text += "".join([chr(token_id % _NUM_CHARACTERS) for token_id in new_ids])
        if not self.length:
            self._search()

    def _search(self) -> None:
        """Each search goes on leftward from the last, so the text is read about once."""
        end = len(self.text) - 1
        for length in range(_MIN_MATCH, min(_MAX_MATCH, end) + 1):
            if (start := self.text.rfind(self.text[-length:], 0, end)) < 0:
                return
            self.end = end = start + length
            self.length = length
