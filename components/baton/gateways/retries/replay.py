"""Follows a second run of a stream, and passes on only what the first run did not reach. Pure.

The two runs need not cut their text into the same chunks, nor interleave their choices alike. So a
stream is read as strands, such as the text of one choice, and each strand is compared by itself.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from baton.runtime.openai_wire import parse_event

_Json = dict[str, Any]
_Key = tuple[object, ...]  # the first item names a choice, a content block or an output item
_Part = tuple[_Key, _Json, str]  # a piece of a strand: its key, and the object and field it is in

_TEXTS = ("content", "reasoning_content", "refusal", "role", "text", "thinking", "partial_json")
_LOGPROBS = ("content", "tokens", "token_logprobs", "top_logprobs")
_INDEXES = ("content_index", "summary_index")
_ENDS_ITEM = ("content_block_stop", "response.output_item.done")
_ENDS_ALL = ("message_delta", "response.completed", "response.incomplete")
_KINDS = ("type", "name", "stop_reason")
_IDS = ("id", "call_id")


class DivergenceError(Exception):
    """The second run gave another answer than the first."""


class Replay:
    def __init__(self, sent: Iterable[bytes]) -> None:
        """`sent` has the events that the client got, without the empty lines between them."""
        self._strands: dict[_Key, list[Any]] = defaultdict(list)
        self._matched: dict[_Key, int] = defaultdict(int)
        self._once: dict[_Key, _Json] = {}  # the events that are no part of a strand
        self._first: dict[object, _Json] = {}  # the first chunk of each choice
        self._ended: set[object] = set()
        self._renamed: dict[bytes, bytes] = {}
        self._sequence_number = 0
        for event in sent:
            key, chunk = _read(event)
            self._sequence_number = chunk.get("sequence_number", -1) + 1 or self._sequence_number
            self._ended |= _ended_items(chunk)
            if key is not None:
                self._once[key] = chunk
                continue
            for choice in chunk.get("choices", ()):
                self._first.setdefault(choice["index"], chunk)
            for strand, holder, field in _parts(chunk):
                self._strands[strand].extend(holder[field])

    def new_part(self, event: bytes) -> bytes:
        """What the client lacks of this event, under the first run's ids, with its empty line."""
        for new, old in self._renamed.items():
            event = event.replace(new, old)
        key, chunk = _read(event)
        if key in self._once:
            self._match_once(chunk, self._once[key])
            return b""
        if key is None and not self._cut(chunk):
            return b""
        self._check_ends(chunk)
        if not chunk:
            return event + b"\n\n"
        if "choices" in chunk:
            self._restore_id(chunk)
        if "sequence_number" in chunk:
            chunk["sequence_number"] = self._sequence_number
            self._sequence_number += 1
        head = event[: event.index(b"data:")]
        return head + b"data: " + msgspec.json.encode(chunk) + b"\n\n"

    def _cut(self, chunk: _Json) -> bool:
        """Take out of the chunk what was sent before. Return whether anything is left."""
        # A choice's first chunk may have no text, and still carry the prompt's logprobs.
        has_news = any(choice["index"] not in self._first for choice in chunk.get("choices", ()))
        for strand, holder, field in list(_parts(chunk)):
            value, start = holder[field], self._matched[strand]
            known = self._strands[strand][start : start + len(value)]
            is_longer = len(known) < len(value)
            if list(value[: len(known)]) != known or (is_longer and strand[0] in self._ended):
                raise DivergenceError
            self._matched[strand] += len(known)
            has_news |= is_longer
            holder[field] = value[len(known) :]
            if known and not holder[field] and field != "text":
                holder[field] = None
        for choice in chunk.get("choices", ()):
            _drop_repeated_calls(choice.get("delta") or {})
        return has_news

    def _check_ends(self, chunk: _Json) -> None:
        """An answer that ends before the first run's did has diverged too."""
        ended = _ended_items(chunk)
        ends_all = chunk.get("type") in _ENDS_ALL or chunk.get("choices") == []
        if ended or ends_all:
            for strand, sent in self._strands.items():
                if (ends_all or strand[0] in ended) and self._matched[strand] < len(sent):
                    raise DivergenceError

    def _restore_id(self, chunk: _Json) -> None:
        """The prompts of a list have an id each."""
        index = chunk["choices"][0]["index"] if chunk["choices"] else None
        first = self._first.get(index) or next(iter(self._first.values()), {})
        chunk |= {name: first[name] for name in ("id", "created") if name in first}

    def _match_once(self, new: _Json, old: _Json) -> None:
        """Check that an event opens what it did in the first run, and learn its new ids."""
        for name, value in new.items():
            if isinstance(value, dict) and isinstance(old.get(name), dict):
                self._match_once(value, old[name])
            elif name in _KINDS and value != old.get(name):
                raise DivergenceError
            elif name in _IDS and value and old.get(name) and value != old[name]:
                self._renamed[msgspec.json.encode(value)] = msgspec.json.encode(old[name])


def _read(event: bytes) -> tuple[_Key | None, _Json]:
    """The event's JSON, and a key if it is an event that a stream has only once."""
    name, data, _ = parse_event(event)
    if not data.startswith(b"{"):  # an annotation, a keep-alive or the end
        return (name, data), {}
    chunk: _Json = msgspec.json.decode(data)
    kind = chunk.get("type", "")
    if chunk.get("choices") or kind == "content_block_delta" or kind.endswith(".delta"):
        return None, chunk
    return (_item(chunk), name, kind, *map(chunk.get, _INDEXES)), chunk


def _item(chunk: _Json) -> object:
    return chunk.get("index", chunk.get("output_index"))


def _ended_items(chunk: _Json) -> set[object]:
    if chunk.get("type") in _ENDS_ITEM:
        return {_item(chunk)}
    return {choice["index"] for choice in chunk.get("choices", ()) if choice.get("finish_reason")}


def _parts(chunk: _Json) -> Iterator[_Part]:
    if "choices" in chunk:
        for choice in chunk["choices"]:
            yield from _choice_parts(choice, chunk.get("nvext") or {})
    elif isinstance(chunk["delta"], dict):  # Anthropic's
        yield from _present((_item(chunk),), chunk["delta"], (*_TEXTS, "signature"))
    else:
        key = (_item(chunk), chunk["type"], *map(chunk.get, _INDEXES))
        yield from _present(key, chunk, ("delta",))


def _choice_parts(choice: _Json, nvext: _Json) -> Iterator[_Part]:
    index, delta = choice["index"], choice.get("delta") or {}
    yield from _present((index,), choice, ("text", "finish_reason"))
    yield from _present((index,), delta, _TEXTS)
    yield from _present((index, "logprobs"), choice.get("logprobs") or {}, _LOGPROBS)
    yield from _present((index,), nvext, ("completion_token_ids",))
    for call in delta.get("tool_calls") or ():
        yield from _present((index, call["index"]), call["function"], ("name", "arguments"))


def _present(key: _Key, holder: _Json, fields: Iterable[str]) -> Iterator[_Part]:
    return (((*key, field), holder, field) for field in fields if holder.get(field))


def _drop_repeated_calls(delta: _Json) -> None:
    """A call's id comes with its name, and the client has the first run's."""
    if calls := delta.get("tool_calls"):
        for call in calls:
            if not call["function"].get("name"):
                call |= {"id": None, "type": None}
        delta["tool_calls"] = [call for call in calls if any(call["function"].values())] or None
