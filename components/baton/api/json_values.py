"""Callers' objects, as the lists, dicts and scalars that JSON has."""

import json
import os
from collections.abc import Mapping, Set
from typing import Any

from baton.errors import BatonError


def to_json_value(value: object, name: str) -> Any:
    try:
        return json.loads(json.dumps(value, default=_simpler))
    except (TypeError, ValueError) as error:
        raise BatonError(f"{name}: {error}") from None


def _simpler(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set | range):
        return list(value)
    if not isinstance(value, type):
        if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers and arrays
            return value.tolist()
        if hasattr(value, "model_dump"):  # TensorRT-LLM's sections, such as KvCacheConfig
            return value.model_dump(mode="json", exclude_unset=True)
    raise TypeError(f"expected text, a number, a list or a dict, got {type(value).__name__}")
