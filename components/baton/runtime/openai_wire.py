"""Reads what an OpenAI server sends: server-sent events, and its list of models. Pure."""

import re
from typing import NamedTuple

import msgspec

END_EVENT = b"data: [DONE]\n\n"

_EMPTY_LINE = re.compile(rb"\n[ \t\r]*\n")


class Event(NamedTuple):
    name: bytes
    data: bytes
    comment: bytes


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


def split_events(received: bytes) -> tuple[list[bytes], bytes]:
    """The whole events, each without the empty line that ends it, and the bytes after them."""
    *events, rest = _EMPTY_LINE.split(received)
    return events, rest


def parse_event(event: bytes) -> Event:
    name = data = comment = b""
    for line in event.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            data += value
        elif field == b"event":
            name = value.strip()
        elif field == b"error":  # llama.cpp's own field
            return Event(b"error", value.strip(), b"")
        elif not field:
            comment += value
    return Event(name, data.strip(), comment)


def model_names(body: bytes) -> list[str]:
    """From a reply of /v1/models. Raises `ValueError` for any other body."""
    return [model.id for model in msgspec.json.decode(body, type=_ModelList).data]
