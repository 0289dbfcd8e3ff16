"""A request's banned words, indexed so that a draw costs little however many there are."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

NO_TOKENS = np.empty(0, np.int64)


class BadWords:
    def __init__(self, words: Iterable[tuple[int, ...]]) -> None:
        endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in words:
            endings[word[:-1]].append(word[-1])
        self._endings = {start: np.array(last, np.int64) for start, last in endings.items()}
        self._lengths = {len(start) for start in endings}
        self.longest_start = max(self._lengths, default=0)

    def after(self, token_ids: list[int], answer_start: int) -> npt.NDArray[np.int64]:
        """The tokens that would complete a banned word inside the answer."""
        tail = tuple(token_ids[max(answer_start, len(token_ids) - self.longest_start) :])
        starts = (tail[len(tail) - length :] for length in self._lengths if length <= len(tail))
        found = [self._endings[start] for start in starts if start in self._endings]
        return np.concatenate(found) if found else NO_TOKENS
