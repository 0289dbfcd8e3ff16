"""Brings messages from the shapes that clients send into the one that templates read. Pure.

What is malformed stays as it is, for the frontend to refuse.
"""

from typing import Annotated, Any, Literal

import msgspec

from baton.gateways.fields.template_fit import fitted
from baton.gateways.fields.template_limits import Message, template_limits

_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])


class _Ordinary(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    role: Literal["system", "user", "assistant"]
    content: msgspec.Raw
    name: msgspec.Raw = msgspec.Raw()


_ORDINARY = msgspec.json.Decoder(list[_Ordinary])
_PARTS = msgspec.json.Decoder(Annotated[list[msgspec.Raw], msgspec.Meta(min_length=1)])


def may_need_mending(messages: bytes | msgspec.Raw) -> bool:
    """It decodes no text, and is False for turns of user and assistant after one system message."""
    try:
        ordinary = _ORDINARY.decode(messages)
        for index, message in enumerate(ordinary):
            if message.role == "system" and index > 0:
                return True
            if memoryview(message.content)[0] != ord('"'):
                if message.role == "assistant":
                    return True
                _PARTS.decode(message.content)
    except msgspec.ValidationError:
        return True
    except (ValueError, RecursionError):
        return False
    return False


def mended_messages(messages: list[Any], template: str | None = None) -> list[Any]:
    """With the `template` that will render them, they are also fitted to its limits."""
    mended: list[Any] = []
    legacy_id = ""
    for index, given in enumerate(messages):
        if not isinstance(given, dict):
            mended.append(given)
            continue
        message = _with_content(given)
        if message.get("role") == "developer":  # templates drop it, or refuse it
            message["role"] = "system"
        elif message.get("role") == "function":
            message |= {"role": "tool", "tool_call_id": legacy_id}
        elif message.get("role") == "assistant":
            if message.get("function_call") and not message.get("tool_calls"):
                legacy_id = f"call-{index}"
                message["tool_calls"] = [{"id": legacy_id, "function": message["function_call"]}]
            _mend_assistant(message)
        mended.append(message)
    return mended if template is None else fitted(mended, template_limits(template))


def _with_content(message: Message) -> Message:
    """A copy. A template adds the content to a string, or prints it as `None` or `[]`."""
    is_empty = message.get("content") in (None, [])
    return message | ({"content": ""} if is_empty else {})


def _mend_assistant(message: Message) -> None:
    message.pop("function_call", None)
    if isinstance(message["content"], list):
        message["content"] = [_as_text_part(part) for part in message["content"]]
    if isinstance(refusal := message.get("refusal"), str) and not message["content"]:
        message["content"] = refusal
    if "reasoning" in message and "reasoning_content" in message:  # one field to the frontend
        reasoning = message.pop("reasoning")
        message["reasoning_content"] = message["reasoning_content"] or reasoning
    if (calls := message.get("tool_calls")) in (None, []):  # templates ask if the key is there
        message.pop("tool_calls", None)
    elif isinstance(calls, list):
        message["tool_calls"] = [_mended_call(call) for call in calls]


def _as_text_part(part: Any) -> Any:
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
    return part


def _mended_call(call: Any) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": text}}:
            function = {"name": name, "arguments": _encoded({"input": text})}
            return {"id": call.get("id"), "type": "function", "function": function}
        case {"function": dict(function)}:
            arguments = _as_object(function.get("arguments"))
            return {"type": "function"} | call | {"function": function | {"arguments": arguments}}
    return call


def _as_object(arguments: Any) -> Any:
    """The frontend takes only an object. An agent sends back whatever the model wrote."""
    if arguments is None:
        return "{}"
    if not isinstance(arguments, str):
        return arguments
    if arguments.strip() in ("", "null"):
        return "{}"
    try:
        _OBJECT.decode(arguments)
    except (ValueError, RecursionError):
        return _encoded({"arguments": arguments})
    return arguments


def _encoded(value: object) -> str:
    return msgspec.json.encode(value).decode()
