"""A prompt's logprobs and text, which the frontend cannot detokenize, as an output's extra data."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from dynamo.llm.exceptions import InvalidArgument
from tokenizers import Tokenizer

from baton.contract import Logprobs, Request
from baton.runtime.prompt_data import Echo, Position, PromptData, TokenLogprob, shortest_float32
from baton.worker.serving.dynamo_output import LEAST_LOGPROB

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_MAX_UNFINISHED_TOKENS = 16  # bytes that never form a character would take quadratic time

_Decode = Callable[[Sequence[int]], str]


class PromptDescriber:
    def __init__(self, model_files: Path) -> None:
        self._path = model_files / "tokenizer.json"

    async def describe(
        self, request: Request, logprobs: Sequence[Logprobs] | None, echo: bool
    ) -> PromptData:
        if logprobs is None and not echo:
            return {}
        prompt = request.prompt[: len(request.prompt) - request.resumed_tokens]
        # A long prompt takes a second, and other requests must stream meanwhile.
        return await asyncio.to_thread(self._describe, prompt, logprobs, echo)

    def _describe(
        self, prompt: Sequence[int], logprobs: Sequence[Logprobs] | None, echo: bool
    ) -> PromptData:
        data: PromptData = {}
        decode = self._decode and functools.cache(self._decode)
        if logprobs is not None:
            pairs = zip(prompt[1:], logprobs, strict=True)
            data["prompt_logprobs"] = [None, *(_position(*pair, decode) for pair in pairs)]
        if echo:
            if decode is None:
                raise InvalidArgument("echo needs a tokenizer.json, and this model has none")
            data["echo"] = _echo(prompt, decode)
        return data

    @functools.cached_property
    def _decode(self) -> _Decode | None:
        """The tokenizer is read on first use, since most workers never need it."""
        if not self._path.exists():
            return None
        tokenizer = Tokenizer.from_file(str(self._path))
        return functools.partial(tokenizer.decode, skip_special_tokens=False)


def _position(token_id: int, entry: Logprobs, decode: _Decode | None) -> Position:
    def listed(token_id: int, logprob: float, rank: int | None) -> TokenLogprob:
        item = TokenLogprob(logprob=shortest_float32(max(logprob, LEAST_LOGPROB)), rank=rank)
        if decode is not None:
            item["decoded_token"] = decode((token_id,))
        return item

    position = {str(token_id): listed(token_id, entry.chosen, entry.rank)}
    for rank, (other_id, logprob) in enumerate(entry.top, start=1):
        position[str(other_id)] = listed(other_id, logprob, rank)
    return position


def _echo(prompt: Sequence[int], decode: _Decode) -> Echo:
    """The tokens of one character all have the offset of the first of them."""
    offsets = []
    length = context = done = 0  # the tokens before `done` make `length` characters
    for end in range(1, len(prompt) + 1):
        offsets.append(length)
        # The tokens before it decide whether a token begins with a space.
        text = decode(prompt[context:end])
        if not text.endswith(_UNFINISHED) or end - done == _MAX_UNFINISHED_TOKENS:
            length += len(text) - len(decode(prompt[context:done]))
            context, done = done, end
    tokens = [decode((token_id,)) for token_id in prompt]
    return Echo(text=decode(prompt), token_ids=list(prompt), tokens=tokens, text_offset=offsets)
