"""Dynamo's preprocessed request, as a request of the engine contract. Pure."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_type_hints

import msgspec
from msgspec.structs import replace

from baton.contract import Guide, Request, Sampling, Stopping
from baton.runtime.gateway_link import LOGIT_BIAS
from baton.runtime.prompt_data import PROMPT_LOGPROBS

DynamoRequest = Mapping[str, Any]

HEALTH_CHECK = "_HEALTH_CHECK"  # the key by which Dynamo's own workers know a health check

_PLAIN_OPTIONS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "n",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
_MODEL_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_EXTRA_OPTIONS = {
    "allowed_token_ids": "allowed_token_ids",
    "bad_words_token_ids": "banned_sequences",
}
_STOP_LISTS = ("stop_token_ids", "stop_token_ids_visible", "stop_token_ids_hidden")
_GUIDE_KINDS = get_args(get_type_hints(Guide)["kind"])
# The frontend numbers the prompts of a list at the end of their ids, which are otherwise UUIDs.
_PROMPT_NUMBER = re.compile(r"-[0-9]{1,3}$")
_PRIORITY_SCALE = 100  # the hint that lies halfway between the default and the highest priority
_ECHO_NEEDS_GATEWAY = (
    "echo works only through Baton's gateway. A worker cannot tell it from prompt_logprobs: 1, so "
    'to ask for that without the gateway, add "nvext": {"extra_fields": ["prompt_logprobs"]}'
)


class RefusedError(Exception):
    """The request asks for what the contract cannot carry. The message is for the client."""


def model_defaults(generation_config: Mapping[str, Any]) -> Sampling:
    """What a model's generation_config.json sets for the options that a client leaves out."""
    options = _without_none(generation_config, _MODEL_OPTIONS)
    if generation_config.get("do_sample") is False:
        options["temperature"] = 0
    return _sampling_from(options)


def to_request(body: DynamoRequest, request_id: str, defaults: Sampling) -> Request:
    """The unsplit form of the request. Each role then sets its own phase."""
    if unsupported := list(_unsupported(body)):
        raise RefusedError(f"this server does not support {', '.join(unsupported)}")
    if _may_be_echo(body):
        raise RefusedError(_ECHO_NEEDS_GATEWAY)
    router_hints = _section(body, "routing")
    try:
        return Request(
            request_id,
            tuple(body["token_ids"]),
            _sampling(body, defaults),
            _stopping(body),
            cache_salt=router_hints.get("cache_salt"),
            dp_rank=router_hints.get("dp_rank"),
            probe=bool(body.get(HEALTH_CHECK)),
            priority=_priority(body),
        )
    except msgspec.ValidationError as error:
        raise RefusedError(f"an option is invalid: {error}") from None


def without_impossible_ends(request: Request, body: DynamoRequest, vocab_size: int) -> Request:
    """The frontend adds the tokenizer's end token, for which the model may have no row."""
    impossible = {token for token in body.get("eos_token_ids") or () if token >= vocab_size}
    if not impossible:
        return request
    ids = tuple(token for token in request.stopping.stop_token_ids if token not in impossible)
    return replace(request, stopping=replace(request.stopping, stop_token_ids=ids))


def with_spare_seed(request: Request, spare: str | None, dynamo_id: str) -> Request:
    """Seed a request that has no seed, from what its gateway sent. Each prompt gets its own."""
    if spare is None or request.sampling.seed is not None:
        return request
    number = found[0] if (found := _PROMPT_NUMBER.search(dynamo_id)) else ""
    digest = hashlib.blake2b(f"{spare}{number}".encode(), digest_size=8).digest()
    seed = int.from_bytes(digest, signed=True)
    return replace(request, sampling=replace(request.sampling, seed=seed))


def image_urls(body: DynamoRequest) -> list[str]:
    items = _section(body, "multi_modal_data").get("image_url") or ()
    urls = [item.get("Url") or item.get("RawUrl") for item in items]
    if not all(isinstance(url, str) for url in urls):
        raise RefusedError("this server takes an image only by its URL")
    return urls


def has_annotation(body: DynamoRequest, name: str) -> bool:
    return name in (body.get("annotations") or ())


def _may_be_echo(body: DynamoRequest) -> bool:
    """The frontend turns `echo` into this option, and would then answer without the prompt."""
    if _section(body, "output_options").get("prompt_logprobs") != 1:
        return False
    fields = _section(_section(body, "extra_args"), "nvext").get("extra_fields") or ()
    return "prompt_logprobs" not in fields and not has_annotation(body, PROMPT_LOGPROBS)


def _unsupported(body: DynamoRequest) -> Iterator[str]:
    sampling = _section(body, "sampling_options")
    for kind, items in _section(body, "multi_modal_data").items():
        if items and kind != "image_url":
            yield f"{kind} in a prompt"
    if sampling.get("use_beam_search"):
        yield "use_beam_search"
    if sampling.get("best_of") not in (None, sampling.get("n") or 1):
        yield "a best_of other than n"
    if sampling.get("length_penalty") not in (None, 1):
        yield "length_penalty"
    yield from _without_none(body, ("prompt_embeds",))
    for name in ("mm_processor_kwargs", "media_io_kwargs"):  # the worker's flags decide
        if body.get(name) or _section(body, "extra_args").get(name):
            yield f"{name} in a request"
    yield from _without_none(_section(body, "stop_conditions"), ("max_thinking_tokens",))
    guided = _section(sampling, "guided_decoding")
    for name in _without_none(guided):
        if name not in _GUIDE_KINDS:
            yield "guided_decoding_backend" if name == "backend" else f"guided_{name}"
    yield from (name for name in _extra_options(body) if name not in _EXTRA_OPTIONS)


def _sampling(body: DynamoRequest, defaults: Sampling) -> Sampling:
    given = _section(body, "sampling_options")
    return _sampling_from(
        msgspec.structs.asdict(defaults)
        | _without_none(given, _PLAIN_OPTIONS)
        | _without_none(_section(body, "output_options"), ("logprobs", "prompt_logprobs"))
        | {_EXTRA_OPTIONS[name]: value for name, value in _extra_options(body).items()}
        | {"guide": _guide(_section(given, "guided_decoding"))}
        | {"logit_bias": _logit_bias(body)}
    )


def _logit_bias(body: DynamoRequest) -> list[tuple[int, float]]:
    """The frontend drops the field, so it comes as an annotation."""
    for annotation in body.get("annotations") or ():
        if annotation.startswith(LOGIT_BIAS):
            try:
                biases = msgspec.json.decode(annotation[len(LOGIT_BIAS) :], type=dict[int, float])
            except ValueError as error:
                raise RefusedError(f"logit_bias must map token ids to numbers: {error}") from None
            return list(biases.items())
    return []


def _sampling_from(options: dict[str, Any]) -> Sampling:
    if options.get("top_k") == -1:  # the other common way to say "no limit"
        options["top_k"] = 0
    return msgspec.convert(options, Sampling)


def _guide(guided: DynamoRequest) -> Guide | None:
    given = _without_none(guided)
    if len(given) > 1:
        raise RefusedError(f"the output can have one constraint, but has {' and '.join(given)}")
    if not given:
        return None
    ((kind, source),) = given.items()
    text = source if isinstance(source, str) else json.dumps(source)
    return msgspec.convert({"kind": kind, "source": text}, Guide)


def _stopping(body: DynamoRequest) -> Stopping:
    conditions = _section(body, "stop_conditions")
    stop_ids = {token for name in _STOP_LISTS for token in conditions.get(name) or ()}
    if not conditions.get("ignore_eos"):
        stop_ids.update(body.get("eos_token_ids") or ())
    limits = _without_none(conditions, ("max_tokens", "min_tokens"))
    return msgspec.convert(limits | {"stop_token_ids": sorted(stop_ids)}, Stopping)


def _priority(body: DynamoRequest) -> float:
    """A direct caller gives a fraction. A client's `nvext.agent_hints.priority` is any integer."""
    if (fraction := body.get("priority")) is not None:
        return msgspec.convert(fraction, float)
    hint = msgspec.convert(_section(body, "routing").get("priority") or 0, int)
    return 0.5 + 0.5 * hint / (abs(hint) + _PRIORITY_SCALE)


def _extra_options(body: DynamoRequest) -> dict[str, Any]:
    return _without_none(_section(_section(body, "extra_args"), "sampling_options"))


def _section(body: DynamoRequest, name: str) -> DynamoRequest:
    return body.get(name) or {}


def _without_none(section: DynamoRequest, names: tuple[str, ...] | None = None) -> dict[str, Any]:
    """The keys that are not None, among `names` if given."""
    return {name: section[name] for name in names or section if section.get(name) is not None}
