"""Rewrites the parts of a history that the model's template would drop or refuse. Pure."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any, NotRequired, TypedDict

import msgspec

from baton.gateways.fields.template_limits import SHORT_ID_LENGTH, Message, TemplateLimits


class _Function(TypedDict):
    name: str
    arguments: str | dict[str, Any]


class _Call(TypedDict):
    id: str
    function: _Function


class _WellFormed(TypedDict):
    role: str
    content: str | list[dict[str, Any]]
    tool_calls: NotRequired[list[_Call]]
    tool_call_id: NotRequired[str]


def fitted(messages: list[Any], limits: TemplateLimits) -> list[Any]:
    try:
        msgspec.convert(messages, list[_WellFormed])
    except msgspec.ValidationError:
        return messages
    if limits.one_system_message:
        messages = _with_one_system_message(messages)
    if limits.one_call_a_message:
        messages = list(_one_call_at_a_time(messages))
    if limits.short_ids:
        messages = [_with_short_ids(each) for each in messages]
    if limits.no_calls:
        messages = [_with_calls_as_text(each, limits.lists_calls) for each in messages]
    if limits.no_tool_role:
        messages = _with_results_as_the_users(messages)
    if limits.calls_need_null:
        messages = [
            each | {"content": None} if each.get("tool_calls") else each for each in messages
        ]
    return messages


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    contents = [each["content"] for each in messages if each["role"] == "system"]
    if not contents:
        return messages
    others = (each for each in messages if each["role"] != "system")
    return [{"role": "system", "content": _joined(contents, "\n\n")}, *others]


def _with_results_as_the_users(messages: list[Message]) -> list[Message]:
    """Such templates want the roles to alternate, so results join the user's turns beside them."""
    turns: list[Message] = []
    for is_users, group in itertools.groupby(messages, lambda m: m["role"] in ("user", "tool")):
        run = list(group)
        if is_users and any(each["role"] == "tool" for each in run):
            run = [{"role": "user", "content": _joined([each["content"] for each in run], "\n\n")}]
        turns += run
    return turns


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Each call gets a message of its own, which its result follows."""
    waiting: list[Message] = []  # some clients give every call the same id
    unanswered: str | None = None  # the call that has stayed in its message
    for message in messages:
        if message["role"] == "tool":
            ids = [each["tool_calls"][0]["id"] for each in waiting]
            if (call_id := message.get("tool_call_id", "")) == unanswered:
                unanswered = None
            elif call_id in ids:
                yield waiting.pop(ids.index(call_id))
            yield message
            continue
        yield from waiting
        first, *others = message.get("tool_calls") or [None]
        waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
        unanswered = first and first["id"]
        yield message | {"tool_calls": [first]} if others else message
    yield from waiting


def _with_short_ids(message: Message) -> Message:
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": _short(call["id"])} for call in calls]}
    if "tool_call_id" in message:
        return message | {"tool_call_id": _short(message["tool_call_id"])}
    return message


def _short(call_id: str) -> str:
    if len(call_id) == SHORT_ID_LENGTH:
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:SHORT_ID_LENGTH]


def _with_calls_as_text(message: Message, as_list: bool) -> Message:
    if message["role"] != "assistant" or not message.get("tool_calls"):
        return message
    calls = [_written(call["function"]) for call in message["tool_calls"]]
    if as_list:
        text = f"<|tool_call|>[{', '.join(calls)}]"
    else:
        text = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    kept = {key: value for key, value in message.items() if key != "tool_calls"}
    return kept | {"content": _joined([message["content"], text], "\n")}


def _written(function: _Function) -> str:
    name, arguments = json.dumps(function["name"], ensure_ascii=False), function["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return f'{{"name": {name}, "arguments": {arguments}}}'


def _joined(contents: list[Any], separator: str) -> str | list[Any]:
    contents = [each for each in contents if each]
    if all(isinstance(each, str) for each in contents):
        return separator.join(contents)
    lists = (
        [{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents
    )
    return [part for parts in lists for part in parts]
