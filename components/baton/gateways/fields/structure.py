"""Bounds the number of a body's parts before anything parses it. Pure.

The frontend takes up to a kilobyte for each list or object.
"""

import re

from baton.gateways.refusal import RefusalError

MAX_ITEMS = 2**18  # strings, keys, lists and objects
MAX_VALUES = 2**22  # numbers too, such as token ids

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def check_structure(body: bytes) -> None:
    if len(body) <= MAX_ITEMS or _fits(body, body.count(b'"') // 2):
        return
    # Text may hold commas and brackets too, so count again without it.
    if not _fits(*_STRING.subn(b"", body, count=MAX_ITEMS + 1)):
        raise RefusalError(
            413,
            f"the body has more than the limit of {MAX_ITEMS} strings, lists and objects, or of "
            f"{MAX_VALUES} values",
        )


def _fits(text: bytes, num_strings: int) -> bool:
    items = num_strings + text.count(b"[") + text.count(b"{")
    return items <= MAX_ITEMS and text.count(b",") < MAX_VALUES
