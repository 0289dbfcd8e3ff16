"""Finds what a chat template cannot render, by trying small chats on it. Pure."""

import functools
import time
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2

from baton.pretrained.chat_template import compile_template

SHORT_ID_LENGTH = 9  # Mistral's templates refuse any other

Message = dict[str, Any]

_SHOWN = "Zq7"
_USER, _ASSISTANT = ({"role": role, "content": "a"} for role in ("user", "assistant"))
_FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class TemplateLimits:
    one_system_message: bool = False  # it drops or refuses any but the first message of that role
    one_call_a_message: bool = False
    short_ids: bool = False
    no_tool_role: bool = False
    no_calls: bool = False  # it drops or refuses `tool_calls`
    calls_need_null: bool = False  # it shows `tool_calls` only beside null content, as DeepSeek's
    lists_calls: bool = False  # the model writes its calls as one list, as Granite 3 does


@functools.lru_cache(maxsize=32)
def template_limits(template: str) -> TemplateLimits:
    """A template that renders not even a plain chat here is taken to have none."""
    try:
        shows = functools.partial(_shows, compile_template(template))
    except jinja2.TemplateError:  # the frontend has filters that Python's Jinja lacks
        return TemplateLimits()
    if not shows([_USER | {"content": _SHOWN}]):
        return TemplateLimits()
    system, other = ({"role": "system", "content": text} for text in (_SHOWN, "a"))
    later = ([system, other, _USER], [other, system, _USER], [_USER, _ASSISTANT, system, _USER])
    short, other_short = "a" * SHORT_ID_LENGTH, "b" * SHORT_ID_LENGTH
    call = _call(short, _SHOWN)
    shows_calls = shows([_USER, _calling(call), _USER]) or shows(_round_trip(call))
    as_text = call | {"function": {"name": _SHOWN, "arguments": "{}"}}
    beside_null = ([_USER, _calling(each) | {"content": None}, _USER] for each in (call, as_text))
    calls_need_null = not shows_calls and any(map(shows, beside_null))
    return TemplateLimits(
        one_system_message=shows([system, _USER]) and not all(map(shows, later)),
        one_call_a_message=shows_calls and not shows(_round_trip(_call(other_short), call)),
        short_ids=shows(_round_trip(call)) and not shows(_round_trip(_call(short * 4, _SHOWN))),
        no_tool_role=not shows(_round_trip(_call(short), result=_SHOWN)),
        no_calls=not (shows_calls or calls_need_null),
        calls_need_null=calls_need_null,
        lists_calls="<|tool_call|>" in template,
    )


def _shows(template: jinja2.Template, messages: list[Message]) -> bool:
    try:
        return _SHOWN in template.render(
            messages=messages,
            tools=[{"type": "function", "function": _FUNCTION}],
            add_generation_prompt=True,
            bos_token="",
            eos_token="",
            raise_exception=_refuse,
            strftime_now=time.strftime,
        )
    except Exception:  # a template is a program, and may raise anything
        return False


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _call(call_id: str, name: str = "f") -> Message:
    function = {"name": name, "arguments": {"x": "a"}}
    return {"id": call_id, "type": "function", "function": function}


def _calling(*calls: Message) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


def _round_trip(*calls: Message, result: str = "a") -> list[Message]:
    results = ({"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls)
    return [_USER, _calling(*calls), *results]
