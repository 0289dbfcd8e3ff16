"""What `LLM.sample` asks an engine for, and what it makes of the frames. Pure."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec.structs import replace
from tokenizers import Tokenizer

from baton.api.detokenizer import IncrementalDetokenizer
from baton.api.json_values import to_json_value
from baton.api.options import CallOptions
from baton.contract import ChoiceFinish, Logprobs, Sampling, Tokens
from baton.contract.limits import MAX_CHOICES
from baton.errors import BatonError

_SEED_STRIDE = 0x9E3779B97F4A7C15  # large, so that calls with nearby seeds share no samples


@dataclasses.dataclass(frozen=True)
class Sample:
    """One continuation. Its tokens include the one that stopped it, which its text may not show."""

    text: str
    token_ids: list[int]
    logprobs: list[float]  # the model's own, before the temperature, penalties and filters
    finish_reason: Literal["stop", "length"]
    prompt_token_ids: list[int]
    top_logprobs: list[dict[int, float]] | None = None  # by token id, the likeliest first


class SampleBuilder:
    def __init__(self, tokenizer: Tokenizer, options: CallOptions, prompt: Sequence[int]) -> None:
        self.finish_reason: ChoiceFinish | None = None
        self._detokenizer = IncrementalDetokenizer(tokenizer, options, prompt)
        self._prompt = prompt
        self._has_alternatives = bool(options.request.sampling.logprobs)
        self._pieces: list[str] = []
        self._tokens: list[tuple[int, Logprobs]] = []

    def add(self, frame: Tokens) -> None:
        """The engine knows no stop strings, so it may send tokens past the end."""
        if self.finish_reason is not None:
            return
        for token_id, logprobs in zip(frame.token_ids, frame.logprobs or (), strict=True):
            self._tokens.append((token_id, logprobs))
            self._pieces.append(self._detokenizer.add([token_id]))
            if self._detokenizer.has_stopped:
                self.finish_reason = "stop"
                return
        self.finish_reason = frame.finish

    def build(self) -> Sample:
        assert self.finish_reason is not None
        return Sample(
            "".join(self._pieces) + self._detokenizer.flush(),
            [token_id for token_id, _ in self._tokens],
            [logprobs.chosen for _, logprobs in self._tokens],
            self.finish_reason,
            list(self._prompt),
            [dict(each.top) for _, each in self._tokens] if self._has_alternatives else None,
        )


def with_logprobs(options: CallOptions, alternatives: object) -> CallOptions:
    count = 0 if alternatives is None else _whole_number("logprobs", alternatives, 0)
    request = replace(options.request, sampling=replace(options.request.sampling, logprobs=count))
    return dataclasses.replace(options, request=request)


def choice_count(n: object) -> int:
    return _whole_number("n", n, 1)


def split_choices(sampling: Sampling, count: int) -> Iterator[Sampling]:
    """A request has only so many choices, and the next must not repeat them."""
    for number, first in enumerate(range(0, count, MAX_CHOICES)):
        seed = sampling.seed
        if number and seed is not None:
            seed = (seed + number * _SEED_STRIDE) % 2**64
        yield replace(sampling, n=min(count - first, MAX_CHOICES), seed=seed)


def _whole_number(name: str, given: object, least: int) -> int:
    value = to_json_value(given, name)
    if type(value) is not int or value < least:
        raise BatonError(f"{name} is {value!r}; it must be a whole number, at least {least}")
    return value
