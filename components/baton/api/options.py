"""The options of one call, as the request that the frontend would make of them. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, get_type_hints

import msgspec
from msgspec.structs import replace

from baton.api.json_values import to_json_value
from baton.contract import Request, Sampling
from baton.errors import BatonError
from baton.settings.schema.suggestions import suggestion
from baton.worker.serving.dynamo_request import RefusedError, to_request


class Options(TypedDict, total=False):
    """Each means what it does in the HTTP API. None is the same as leaving it out."""

    max_tokens: int | None
    min_tokens: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stop: str | list[str] | None
    stop_token_ids: list[int] | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    allowed_token_ids: list[int] | None
    bad_words_token_ids: list[list[int]] | None
    guided_json: dict[str, Any] | None
    guided_regex: str | None
    guided_choice: list[str] | None
    guided_grammar: str | None
    cache_salt: str | None


_TYPES: dict[str, Any] = get_type_hints(Options) | {
    "max_length": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
}
_ADVICE = {
    "stream": "use `stream` or `stream_chat`",
    "logprobs": "use `sample`",
    "n": "each prompt gives one string, so repeat the prompt, or use `sample`",
}
_FRONTEND_MAXIMA = {"temperature": 2, "repetition_penalty": 2}  # below the contract's own


@dataclass(frozen=True)
class CallOptions:
    """What all prompts of one call share."""

    request: Request  # with no prompt and no id yet
    stop: tuple[str, ...]
    shows_stop: bool
    skips_special_tokens: bool


def parse_options(
    options: Mapping[str, Any], defaults: Sampling, eos_ids: Sequence[int]
) -> CallOptions:
    given = dict(options)
    logit_bias = _bias_pairs(given.pop("logit_bias", None))
    given = {name: _checked(name, value) for name, value in given.items()}
    given = {name: value for name, value in given.items() if value is not None}
    if "max_length" in given:
        given.setdefault("max_tokens", given["max_length"])
    if given.get("ignore_eos"):
        given |= {"stop": [], "stop_token_ids": []}
    stop = given.get("stop", [])
    stop = [stop] if isinstance(stop, str) else stop
    request = _request(given, defaults, eos_ids)
    return CallOptions(
        replace(request, sampling=replace(request.sampling, logit_bias=logit_bias)),
        tuple(filter(None, stop)),
        given.get("include_stop_str_in_output", False),
        given.get("skip_special_tokens", True),
    )


def _checked(name: str, value: object) -> Any:
    if name not in _TYPES:
        advice = f"; {_ADVICE[name]}" if name in _ADVICE else suggestion(name, _TYPES, cutoff=0.6)
        raise BatonError(f"there is no option {name!r}{advice}")
    try:
        converted = msgspec.convert(to_json_value(value, name), _TYPES[name] | None)
    except msgspec.ValidationError as error:
        raise BatonError(f"{name}: {error}") from None
    if name in _FRONTEND_MAXIMA and (converted or 0) > _FRONTEND_MAXIMA[name]:
        raise BatonError(f"{name} is {converted}; it must be at most {_FRONTEND_MAXIMA[name]}")
    return converted


def _bias_pairs(biases: object) -> tuple[tuple[int, float], ...]:
    """Read as pairs, since JSON's keys take no NumPy number and would merge 5 with "5"."""
    if biases is None:
        return ()
    if not isinstance(biases, Mapping):
        raise BatonError(f"logit_bias maps token ids to biases; got {type(biases).__name__}")
    listed = to_json_value(list(biases.items()), "logit_bias")
    try:
        pairs = msgspec.convert(listed, list[tuple[int | str, float]])
        return tuple((int(token_id), bias) for token_id, bias in pairs)
    except (msgspec.ValidationError, ValueError) as error:
        raise BatonError(f"logit_bias maps token ids to biases: {error}") from None


def _request(given: dict[str, Any], defaults: Sampling, eos_ids: Sequence[int]) -> Request:
    guides = {
        name.removeprefix("guided_"): value
        for name, value in given.items()
        if name.startswith("guided_")
    }
    token_lists = {name: given.get(name) for name in ("allowed_token_ids", "bad_words_token_ids")}
    body = {
        "token_ids": (),
        "eos_token_ids": eos_ids,
        # Of these three, `to_request` reads only the keys that belong there.
        "sampling_options": given | {"guided_decoding": guides},
        "stop_conditions": given,
        "routing": given,
        "extra_args": {"sampling_options": token_lists},
    }
    try:
        return to_request(body, "", defaults)
    except RefusedError as error:
        raise BatonError(str(error)) from None
