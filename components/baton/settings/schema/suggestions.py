"""Suggestions for misspelt names."""

import difflib
from collections.abc import Iterable


def suggestion(name: object, valid: Iterable[str], *, cutoff: float = 0.0) -> str:
    """`; did you mean 'x'?` for the nearest valid name, or nothing if none is within `cutoff`."""
    by_folded = {_fold(candidate): candidate for candidate in valid}
    nearest = difflib.get_close_matches(_fold(str(name)), by_folded, n=1, cutoff=cutoff)
    return f"; did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def _fold(name: str) -> str:
    return name.lower().replace("-", "_")
