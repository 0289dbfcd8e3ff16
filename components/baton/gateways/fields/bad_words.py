"""Turns banned words into tokens with the frontend's tokenizer, which every model has."""

import functools
import time
from collections.abc import Sequence

from baton.concurrency import map_concurrently
from baton.gateways.refusal import RefusalError
from baton.gateways.retries.retrier import Retrier
from baton.gateways.route_checks import prompt_token_ids
from baton.gateways.routes import COMPLETIONS

MAX_WORDS = 256
_MAX_CHARACTERS = 1024
_KEPT_TEXTS = 4096
_KEPT_SECONDS = 60  # another model may come to be served under the same name
_AT_ONCE = 16
_UNRELATED = ("a", "the")  # the tokens that these share are the tokenizer's prefix, such as BOS


class BadWords:
    def __init__(self, retrier: Retrier) -> None:
        self._retrier = retrier
        self._known: dict[tuple[str, str], list[int]] = {}
        self._cleared_at = 0.0

    async def tokens(self, model: str, words: Sequence[str]) -> list[list[int]]:
        """A word has other tokens after a space, and both forms are banned."""
        if max(map(len, words)) > _MAX_CHARACTERS:
            raise RefusalError(400, f"a bad word may have at most {_MAX_CHARACTERS} characters")
        if len(self._known) > _KEPT_TEXTS or time.monotonic() - self._cleared_at > _KEPT_SECONDS:
            self._known, self._cleared_at = {}, time.monotonic()
        texts = dict.fromkeys([*words, *(f" {word}" for word in words if not word[0].isspace())])
        tokenize = functools.partial(self._tokenize, model)
        first, second, *sequences = await map_concurrently(
            tokenize, [*_UNRELATED, *texts], _AT_ONCE
        )
        pairs = enumerate(zip(first, second, strict=False))
        start = next((index for index, (one, other) in pairs if one != other), 0)
        return [sequence[start:] for sequence in sequences if sequence[start:]]

    async def _tokenize(self, model: str, text: str) -> list[int]:
        if (known := self._known.get((model, text))) is not None:
            return known
        tokens = await prompt_token_ids(
            self._retrier, COMPLETIONS, {"model": model, "prompt": text}
        )
        self._known[model, text] = tokens
        return tokens
