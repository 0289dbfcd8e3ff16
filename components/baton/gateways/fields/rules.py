"""What becomes of each of OpenAI's and vLLM's fields that the frontend refuses or drops. Pure.

A field that is not named here goes to the frontend, which serves it or refuses it by name.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from baton.gateways.fields.body import Fields
from baton.gateways.refusal import invalid
from baton.gateways.routes import CHAT, COMPLETIONS
from baton.runtime.gateway_link import LOGIT_BIAS

_UNSET = re.compile(rb'null|""|\[\s*\]|\{\s*\}')
_REQUIRED = ("model", "prompt", "messages", "input")
_TOKEN_ID = re.compile(r"[0-9]{1,10}")
_AUDIO_PART = re.compile(rb'"input_audio"\s*:')
_ANY_JSON = re.compile(rb"\{\s*\}")  # as a schema

# No value of these changes an answer.
_HARMLESS = (
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("service_tier", "request_id", "session_id", "stream_interval", "guided_decoding_backend"),
    "prediction",
)
# Each of these is served with this one value.
_DEFAULTS: dict[str, object] = {
    "use_beam_search": False,
    "early_stopping": False,
    "length_penalty": 1,
    "best_of": 1,
    "detokenize": True,
    "spaces_between_special_tokens": True,
    "return_token_ids": False,
    "return_prompt_text": False,
    "return_token_offsets": False,
    "return_assistant_tokens_mask": False,
    "routed_experts_prompt_start": 0,
    "store": False,
}
_DEFAULTS_BY_ROUTE = {
    CHAT: _DEFAULTS | {"echo": False, "add_special_tokens": False},
    COMPLETIONS: _DEFAULTS | {"logprobs": False},
}
_NO_EFFECT = {
    "suffix": "nothing is filled in before it",
    "audio": "answers are text",
    "verbosity": "ask for a length in the prompt",
    "store": "nothing is stored",
}
_REPLACED = {"functions": "tools", "function_call": "tool_choice"}
_GUIDES = ("json", "regex", "choice", "grammar", "whitespace_pattern")
_Priority = Annotated[int, msgspec.Meta(gt=-(2**31), lt=2**31)]


def drop_unset(fields: Fields) -> None:
    """Empty and null values mean what a missing field means."""
    for name in [name for name, raw in fields.raw.items() if _UNSET.fullmatch(raw)]:
        is_schema = name == "guided_json" and _ANY_JSON.fullmatch(fields.raw[name])
        if name not in _REQUIRED and not is_schema:
            fields.drop(name)


def apply_rules(path: str, fields: Fields) -> list[str]:
    """Rewrite a chat or a completion. Return a warning for each field that will have no effect."""
    searches = bytes(fields.raw.get("web_search_options", b"null")) != b"null"  # `{}` turns it on
    drop_unset(fields)
    _drop_idle(path, fields)
    for old, new in _REPLACED.items():
        if old in fields:
            raise invalid(old, f"{old} is not supported; use {new}")
    _translate_sampling(fields)
    _translate_guides(path, fields)
    if path == COMPLETIONS and "max_completion_tokens" in fields:
        fields.set("max_tokens", fields.pop("max_completion_tokens"))
    warnings = list(_without_effect(fields))
    for name in _NO_EFFECT:
        fields.drop(name)
    return [*warnings, "web_search_options has no effect"] if searches else warnings


def carry_logit_bias(fields: Fields, vocab_size: int) -> list[str]:
    """The frontend drops the field, but not an annotation. Return any warning.

    Programs that were written for another tokenizer send ids that this model lacks.
    """
    if (given := fields.pop("logit_bias", dict[str, float])) is None:
        return []
    known = {
        int(key): bias
        for key, bias in given.items()
        if _TOKEN_ID.fullmatch(key) and int(key) < vocab_size
    }
    fields.extend_nvext("annotations", LOGIT_BIAS + msgspec.json.encode(known).decode())
    if len(known) < len(given):
        return [f"logit_bias has no effect for keys that are not token ids below {vocab_size}"]
    return []


def _drop_idle(path: str, fields: Fields) -> None:
    for name in fields.raw.keys() & _HARMLESS:
        fields.drop(name)
    defaults = _DEFAULTS_BY_ROUTE[path]
    for name in fields.raw.keys() & defaults.keys():
        value, default = fields.get(name), defaults[name]
        if value == default and isinstance(value, bool) == isinstance(default, bool):
            fields.drop(name)
    if "best_of" in fields and fields.get("best_of") == fields.get("n"):
        fields.drop("best_of")
    if "stream_options" in fields and fields.get("stream") is not True:
        fields.drop("stream_options")
    if isinstance(stop := fields.get("stop"), list) and ("" in stop or None in stop):
        fields.set("stop", [each for each in stop if each not in ("", None)])
        drop_unset(fields)


def _translate_sampling(fields: Fields) -> None:
    if fields.get("top_p") == 0:  # only the likeliest token is left
        fields.drop("top_p")
        fields.set("top_k", 1)
    if priority := fields.pop("priority", _Priority):  # in vLLM the lower goes first
        nvext = fields.get("nvext", dict) or {}
        hints = nvext.get("agent_hints") or {}
        if isinstance(hints, dict):
            fields.set("nvext", nvext | {"agent_hints": {"priority": -priority} | hints})


def _translate_guides(path: str, fields: Fields) -> None:
    for name, value in (fields.pop("structured_outputs", dict) or {}).items():
        if name in _GUIDES and (value or (name, value) == ("json", {})):
            _set_guide(fields, "structured_outputs", f"guided_{name}", value)
        elif name == "json_object" and value:
            _set_guide(fields, "structured_outputs", "guided_json", {"type": "object"})
        elif value and name not in ("disable_any_whitespace", "disable_fallback"):
            raise invalid(
                "structured_outputs", f"structured_outputs.{name!s:.100} is not supported"
            )
    schema = _schema(fields.pop("response_format", dict)) if path == COMPLETIONS else None
    if schema is not None:
        _set_guide(fields, "response_format", "guided_json", schema)


def _set_guide(fields: Fields, source: str, name: str, value: object) -> None:
    if name in fields:
        raise invalid(source, f"the output can have one constraint, but has {source} and {name}")
    fields.set(name, value)


def _schema(response_format: dict[str, Any] | None) -> object:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise invalid("response_format", "response_format must be text, json_object or a json_schema")


def _without_effect(fields: Fields) -> Iterator[str]:
    for name, reason in _NO_EFFECT.items():
        if name in fields:
            yield f"{name} has no effect: {reason}"
    if fields.get("modalities") not in (None, ["text"]):
        yield "modalities has no effect: answers are text"
    if _AUDIO_PART.search(fields.raw.get("messages", b"")):
        yield "input_audio has no effect: the model does not hear it"
    if fields.get("top_logprobs") and not fields.get("logprobs"):
        yield "top_logprobs has no effect without logprobs"
    if fields.get("ignore_eos"):
        stops = [name for name in ("stop", "stop_token_ids") if name in fields]
        yield from (f"{name} has no effect beside ignore_eos" for name in stops)
