"""Turns what a user wrote into a typed value. Each function raises ValueError with the reason."""

import json
import math
import os
import re
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, NoReturn

from baton.settings.schema.yaml_file import (
    MAX_DEPTH,
    MAX_KEY_LENGTH,
    MAX_VALUES,
    read_text,
    whole_characters,
)

TRUE_WORDS = ("true", "1", "yes", "on")
FALSE_WORDS = ("false", "0", "no", "off")
_TOO_DEEP = f"the JSON is nested too deeply, at more than {MAX_DEPTH} levels"


def to_bool(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in TRUE_WORDS + FALSE_WORDS:
        raise ValueError(f"expected true or false, got {shown(value)}")
    return word in TRUE_WORDS


def to_int(value: object) -> int:
    number = _decimal(value, "a whole number")
    if number != number.to_integral_value():
        raise ValueError(f"expected a whole number, got {shown(value)}")
    if number.copy_abs() >= 2**63:
        raise ValueError(f"{shown(value)} is too large")
    return int(number)


def to_float(value: object) -> float:
    number = float(_decimal(value, "a number"))
    if not math.isfinite(number):
        raise ValueError(f"{shown(value)} is too large")
    return number


def to_milliseconds(text: str) -> float:
    """A latency limit: `500ms` or `2s`. A bare number is in milliseconds."""
    if not (match := re.fullmatch(r"([\d.]+) ?(ms|s)?", text)):
        raise ValueError(f"expected a time such as 500ms or 2s, got {text!r}")
    if not 1e-9 <= (number := to_float(match[1])) <= 1e9:
        raise ValueError(f"expected a number above 0 and up to a billion, got {match[1]}")
    return number * (1000 if match[2] == "s" else 1)


def to_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises on `~unknown`)


def to_object(text: str) -> dict[str, Any]:
    """A JSON object, or `@FILE` for a file that holds one."""
    if text.startswith("@"):
        text = read_text(to_path(text[1:]))
    try:
        value = json.loads(text, object_pairs_hook=_unique, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"not valid JSON at {place}: {error.msg}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if not isinstance(value, dict):
        raise ValueError('expected a JSON object, such as {"key": 1}')
    _check_limits(value)
    return value


def shown(value: object) -> str:
    """A value for a message. The contents of a section stay out, since they may hold a secret."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return repr(value) if isinstance(value, str) else json.dumps(value)


def _decimal(value: object, expected: str) -> Decimal:
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        number = Decimal("NaN")
    if not number.is_finite():
        raise ValueError(f"expected {expected}, got {shown(value)}")
    return number


def _check_limits(top: dict[str, Any]) -> None:
    """JSON has the limits of a YAML file."""
    pending: list[tuple[object, int]] = [(top, 0)]
    for value, depth in pending:
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if isinstance(value, str):
            whole_characters(value)
        elif isinstance(value, list):
            pending += [(item, depth + 1) for item in value]
        elif isinstance(value, dict):
            if any(len(key) > MAX_KEY_LENGTH for key in value):
                raise ValueError(f"a key has more than {MAX_KEY_LENGTH:,} characters")
            pending += [(item, depth + 1) for item in (*value, *value.values())]
        if len(pending) > MAX_VALUES:
            raise ValueError(f"the JSON has more than {MAX_VALUES:,} values")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"duplicate key {key!r}; keep one")
        result[key] = value
    return result


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"not valid JSON: {word} is not a number")
