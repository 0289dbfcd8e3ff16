"""The one line that a refused or failed request gets, whichever process writes it. Pure."""

import json
import logging
import re
from collections.abc import Mapping
from typing import NamedTuple

LONGEST_ID = 128

_LONGEST_REASON = 240
_NO_ROOM = (429, 503, 529)
_NOT_IMPLEMENTED = 501
_PROBE = re.compile(r"/(health|live|metrics|v2/health/\w+|v[12]/models/.+/ready)")
_BARE_VALUE = re.compile(r"[\w./:@+-]+", re.ASCII)
# The ways in which a reason repeats what the client sent, which may be a prompt or a credential.
_REDACTIONS = (
    (re.compile(r' \(["\[{].*\) is invalid:', re.DOTALL), " is invalid:"),
    (re.compile(r'"(?:[^"\\]|\\.)*"?', re.DOTALL), "'...'"),
    (re.compile(r"(?<=\w://)\S+|(?<=;base64,)\S+"), "..."),
)


class RequestLine(NamedTuple):
    level: int
    message: str
    fields: dict[str, object]


def unserved_line(
    status: int, reason: str, *, is_cut_off: bool = False, **details: str | None
) -> RequestLine:
    """A client's mistake is no fault of the graph's, and a lack of room is only a warning.

    `is_cut_off` says that its answer had begun. A 503 then means that a process was lost.
    """
    if status in _NO_ROOM and not is_cut_off:
        level, event = logging.WARNING, "Refused a request"
    elif status < 500 or status == _NOT_IMPLEMENTED:
        level, event = logging.INFO, "Refused a request"
    else:
        level, event = logging.ERROR, "A request failed"
    fields: dict[str, object] = {"status": status, "reason": redacted(reason)}
    fields |= {name: value[:LONGEST_ID] for name, value in details.items() if value}
    return RequestLine(level, f"{event}: {as_pairs(fields)}", fields)


def is_probe(path: str) -> bool:
    """These routes answer a question with their status, so an error status is no refusal."""
    return bool(_PROBE.fullmatch(path))


def redacted(reason: str) -> str:
    """Short, on one line, and without the strings and addresses that it quotes."""
    reason = reason[: 8 * _LONGEST_REASON]
    for pattern, replacement in _REDACTIONS:
        reason = pattern.sub(replacement, reason)
    reason = " ".join(reason.split())
    return reason if len(reason) <= _LONGEST_REASON else f"{reason[:_LONGEST_REASON]}..."


def as_pairs(fields: Mapping[str, object]) -> str:
    """In logfmt. A value is quoted unless it is one plain word, so it cannot pass for a field."""
    return " ".join(f"{name}={_quoted(str(value))}" for name, value in fields.items())


def _quoted(value: str) -> str:
    return value if _BARE_VALUE.fullmatch(value) else json.dumps(value, ensure_ascii=False)
