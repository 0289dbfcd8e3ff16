"""Turns a prompt's segments into token ids, or into text of exactly as many tokens."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from baton.bench.workloads.workload import Segment
from baton.errors import BatonError
from baton.pretrained import tokenizer as tokenizer_files
from baton.runtime.hub import model_folder

_IN_EVERY_VOCABULARY = range(10, 256)
# A word with its space, which no tokenizer joins to its neighbour; failing that, a letter.
_PLAIN_TOKENS = (re.compile("[Ġ▁][a-z]{2,}"), re.compile("[A-Za-z]"))
_MIN_PLAIN_TOKENS = 16


class PromptGenerator:
    """A segment's tokens depend on its key and the seed alone."""

    def __init__(self, seed: int, tokenizer: Tokenizer | None = None) -> None:
        self._seed = seed
        self._tokenizer = tokenizer
        self._ids = np.array(_plain_ids(tokenizer) if tokenizer else _IN_EVERY_VOCABULARY)

    def token_ids(self, prompt: Sequence[Segment]) -> list[int]:
        noise = b"".join(
            hashlib.shake_128(f"{self._seed} {segment.key}".encode()).digest(4 * segment.tokens)
            for segment in prompt
        )
        ids: list[int] = self._ids[np.frombuffer(noise, "<u4") % len(self._ids)].tolist()
        return ids

    def text(self, prompt: Sequence[Segment]) -> str:
        assert self._tokenizer is not None
        return str(self._tokenizer.decode(self.token_ids(prompt)))

    def completion_text(self, prompt: Sequence[Segment]) -> str:
        """Text that leaves room for the special tokens that a server adds. It is never empty."""
        assert self._tokenizer is not None
        token_ids = self.token_ids(prompt)
        length = len(token_ids) - self._tokenizer.num_special_tokens_to_add(is_pair=False)
        return str(self._tokenizer.decode(token_ids[: max(length, 1)]))


def load_tokenizer(model: str) -> Tokenizer:
    folder = tokenizer_files.with_tokenizer_json(model_folder(model, weights=False))
    return tokenizer_files.load_tokenizer(folder)


def _plain_ids(tokenizer: Tokenizer) -> list[int]:
    """Tokens that decoding and encoding again leaves unchanged, in any order."""

    def round_trips(ids: list[int]) -> bool:
        return bool(tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False).ids == ids)

    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    for pattern in _PLAIN_TOKENS:
        matching = (index for piece, index in vocabulary.items() if pattern.fullmatch(piece))
        ids = sorted(index for index in matching if round_trips([index]))
        if len(ids) >= _MIN_PLAIN_TOKENS and round_trips(ids + ids[::-1]):
            return ids
    raise BatonError(
        "this tokenizer gives no text of an exact length; use --prompts ids without --tokenizer"
    )
