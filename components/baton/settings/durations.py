"""A latency limit, as graphs and the command line write it."""

import re

from baton.settings.values import to_float


def to_milliseconds(text: str) -> float:
    """`500ms` or `2s`. A bare number is in milliseconds."""
    if not (match := re.fullmatch(r"([\d.]+) ?(ms|s)?", text)):
        raise ValueError(f"expected a time such as 500ms or 2s, got {text!r}")
    if not 1e-9 <= (number := to_float(match[1])) <= 1e9:
        raise ValueError(f"expected a number above 0 and up to a billion, got {match[1]}")
    return number * (1000 if match[2] == "s" else 1)
