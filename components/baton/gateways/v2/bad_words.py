"""Turns banned words into tokens with the frontend's tokenizer, so the gateway needs no model."""

import functools
import time
from collections.abc import Sequence

import msgspec

from baton.concurrency import map_concurrently
from baton.gateways.frontend_client import FrontendClient
from baton.gateways.refusal import RefusalError
from baton.runtime.route_check import ROUTE_CHECK

_MAX_CHARACTERS = 1024
_KEPT_TEXTS = 4096
_KEPT_SECONDS = 60  # another model may come to be served under the same name
_AT_ONCE = 16
_UNRELATED = ("a", "the")  # the tokens that these share are the tokenizer's prefix, such as BOS


class BadWords:
    def __init__(self, frontends: FrontendClient) -> None:
        self._frontends = frontends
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
        # The frontend reports a prompt's tokens when asked, and no engine sees a route check.
        request = {"model": model, "prompt": text, "max_tokens": 1, "stream": True}
        request["nvext"] = {"annotations": ["token_ids", ROUTE_CHECK]}
        async with self._frontends.raw_events("/v1/completions", request) as batches:
            events = [event async for batch in batches for event in batch]
        for event in events:
            if event.startswith(b"event: token_ids"):
                listed = event[event.index(b"[") : event.rindex(b"]") + 1]
                self._known[model, text] = msgspec.json.decode(listed, type=list[int])
                return self._known[model, text]
        raise RefusalError(501, "bad_words need a frontend whose `nvext` extensions are enabled")
