"""A request's sampling parameters, indexed once so that each token's sampling costs little."""

import functools
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from baton.contract import Request

TokenIds = npt.NDArray[np.int64]
NO_TOKENS = np.empty(0, np.int64)


class SamplingState:
    def __init__(self, request: Request) -> None:
        # A migrated request's earlier output is not part of its client's prompt.
        self.prompt_ids = request.prompt[: len(request.prompt) - request.resumed_tokens]
        self.stop_token_ids = np.array(request.stopping.stop_token_ids, np.int64)
        self.bad_words = BadWords(request.sampling.banned_sequences)
        pairs = request.sampling.logit_bias
        self.biased_ids = np.array([token_id for token_id, _ in pairs], np.int64)
        self.biases = np.array([bias for _, bias in pairs], np.float32)
        self._allowed_token_ids = request.sampling.allowed_token_ids or ()
        self._allowed_mask: npt.NDArray[np.bool_] | None = None

    @functools.cached_property
    def unique_prompt_ids(self) -> TokenIds:
        return np.unique(np.array(self.prompt_ids, np.int64))

    def allowed_mask(self, vocab_size: int) -> npt.NDArray[np.bool_]:
        if self._allowed_mask is None:
            self._allowed_mask = np.zeros(vocab_size, np.bool_)
            self._allowed_mask[list(self._allowed_token_ids)] = True
        return self._allowed_mask


class BadWords:
    def __init__(self, words: Iterable[tuple[int, ...]]) -> None:
        last_tokens: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in words:
            last_tokens[word[:-1]].append(word[-1])
        self._by_prefix = {prefix: np.array(ids, np.int64) for prefix, ids in last_tokens.items()}
        self._prefix_lens = {len(prefix) for prefix in last_tokens}
        self.max_prefix_len = max(self._prefix_lens, default=0)

    def after(self, token_ids: list[int], output_start: int) -> TokenIds:
        """The tokens that would complete a bad word inside the output."""
        tail = tuple(token_ids[max(output_start, len(token_ids) - self.max_prefix_len) :])
        prefixes = (tail[len(tail) - size :] for size in self._prefix_lens if size <= len(tail))
        found = [self._by_prefix[prefix] for prefix in prefixes if prefix in self._by_prefix]
        return np.concatenate(found) if found else NO_TOKENS
