"""Readers for the worker's flags that have a syntax of their own."""

import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import msgspec

from baton.settings.runtime import to_name
from baton.settings.schema.values import to_bool, to_float, to_int, to_object, to_path

_SUFFIXES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


class _StructuralTag(msgspec.Struct, forbid_unknown_fields=True):
    """What Dynamo's `ModelRuntimeConfig.set_structural_tag` takes."""

    scope: Literal["auto", "always"] = "always"
    schema: Literal["auto", "strict"] = "auto"
    allow_tool_calls_with_structured_output: bool = False
    exclude_special_tokens: bool | None = None
    reasoning_boundary: Literal["auto", "structural_tag", "backend"] = "auto"
    tool_arguments_any_order: bool = False


def to_endpoint(text: str) -> str:
    """`namespace.component.endpoint`, without the scheme."""
    parts = text.removeprefix("dyn://").split(".")
    if len(parts) != 3 or not all(parts):
        raise ValueError(f"expected dyn://namespace.component.endpoint, got {text!r}")
    return ".".join(map(to_name, parts))


def to_endpoint_types(text: str) -> str:
    kinds = {kind.strip().lower() for kind in text.split(",")}
    if kinds != {"none"} and not kinds <= {"chat", "completions"}:
        raise ValueError(f"expected chat, completions, both with a comma, or none, got {text!r}")
    return ",".join(sorted(kinds))


def to_tokens(text: object) -> int:
    """As in vLLM, `32k` is 32,000 and `32K` is 32,768."""
    if match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKmM])", str(text).strip()):
        return int(Decimal(match[1]) * _SUFFIXES[match[2]])
    return to_int(text)


def to_device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", text):
        raise ValueError(f"expected auto, cpu, cuda or cuda:N, got {text!r}")
    return text


def to_factory(text: str) -> str:
    module, _, name = text.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise ValueError(f"expected package.module:factory, got {text!r}")
    return text


def to_template(text: str) -> Path:
    """Variables are expanded in this one path, as `dynamo.trtllm` does."""
    return to_path(os.path.expandvars(text))


def to_structural_tag(text: str) -> dict[str, Any] | None:
    if text.lstrip().startswith(("{", "@")):
        return msgspec.structs.asdict(msgspec.convert(to_object(text), _StructuralTag))
    return msgspec.structs.asdict(_StructuralTag()) if to_bool(text) else None


def to_stall_seconds(text: str) -> float:
    """A limit under a second could expire between two heartbeats of a healthy engine."""
    if 0 < (seconds := to_float(text)) < 1:
        raise ValueError(f"must be at least 1, or 0 for no limit, got {text}")
    return seconds
