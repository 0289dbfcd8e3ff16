"""Run in a process of its own: report whether TensorRT-LLM can run, and what its `LLM` takes."""

import enum
import importlib
import json
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

MARK = "baton-probe: "  # TensorRT-LLM prints lines of its own
_PLAIN = {int: "int", float: "float", bool: "bool", str: "str", type(None): "null"}
_SECTION_DEPTH = 3


def describe(annotation: Any, depth: int = 0) -> str | dict[str, Any]:
    """A pydantic annotation in the form of `trtllm_listing.yaml`."""
    members = _members(annotation)
    models = [member for member in members if hasattr(member, "model_fields")]
    only_models = all(member in models or member is type(None) for member in members)
    if models and only_models and depth < _SECTION_DEPTH:
        return {
            name: describe(field.annotation, depth + 1)
            for model in reversed(models)
            for name, field in model.model_fields.items()
        }
    words = [word for member in members for word in _words(member)]
    return "any" if "any" in words else "|".join(words)


def _members(annotation: Any) -> list[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _members(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [member for argument in arguments for member in _members(argument)]
    return [annotation]


def _words(member: Any) -> list[str]:
    origin, arguments = typing.get_origin(member), typing.get_args(member)
    if isinstance(member, enum.EnumMeta):
        members: Mapping[str, enum.Enum] = member.__members__
        origin, arguments = Literal, tuple(option.value for option in members.values())
    if origin is Literal and all(isinstance(argument, str) for argument in arguments):
        return list(arguments)
    if origin is list and arguments and describe(arguments[0]) in ("int", "float"):
        return [f"{describe(arguments[0])}[]"]
    return [_PLAIN.get(member, "any") if isinstance(member, type) else "any"]


def _findings() -> dict[str, Any]:
    try:
        package = importlib.import_module("tensorrt_llm")
        gpus = importlib.import_module("torch").cuda.device_count()
    except Exception as error:  # a broken install fails in many ways
        return {"problem": f"does not import ({type(error).__name__}: {error})"}
    try:
        keywords = describe(importlib.import_module("tensorrt_llm.llmapi.llm_args").TorchLlmArgs)
    except (ImportError, AttributeError):
        keywords = "any"
    return {
        "version": str(getattr(package, "__version__", "")),
        "gpus": gpus,
        "keywords": keywords if isinstance(keywords, dict) else None,
    }


if __name__ == "__main__":
    print(f"\n{MARK}{json.dumps(_findings())}", flush=True)
