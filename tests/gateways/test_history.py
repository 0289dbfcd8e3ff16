import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.gateways.fields.history import may_need_mending, mended_messages
from baton.gateways.fields.template_limits import TemplateLimits, template_limits

PARTS = [{"type": "text", "text": "a"}]


def message(role, content="a", **more):
    return {"role": role, "content": content} | more


def call(arguments="{}", call_id="a"):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def calling(*calls):
    return message("assistant", "", tool_calls=list(calls))


def result(call_id):
    return message("tool", tool_call_id=call_id)


USER, SYSTEM, ASSISTANT = map(message, ("user", "system", "assistant"))


def test_an_ordinary_chat_passes_unread():
    chat = [
        SYSTEM,
        message("user", PARTS),
        ASSISTANT,
        message("user", '"tool_calls": null', name="n"),
    ]
    assert not may_need_mending(json.dumps(chat, indent=1).encode())
    assert mended_messages(chat) == chat


@pytest.mark.parametrize(
    ("sent", "mended"),
    [
        (message("developer"), SYSTEM),
        (message("user", []), message("user", "")),
        (message("system", None), message("system", "")),
        (result("a") | {"content": None}, result("a") | {"content": ""}),
        ({"role": "assistant", "tool_calls": [call()]}, calling(call())),
        (ASSISTANT | {"tool_calls": []}, ASSISTANT),
        (ASSISTANT | {"tool_calls": None, "function_call": None}, ASSISTANT),
        (message("assistant", None, refusal="a"), ASSISTANT | {"refusal": "a"}),
        (message("assistant", [{"type": "refusal", "refusal": "a"}]), message("assistant", PARTS)),
        (
            ASSISTANT | {"reasoning": "b", "reasoning_content": None},
            ASSISTANT | {"reasoning_content": "b"},
        ),
        *((calling(call(empty)), calling(call())) for empty in ("", " ", "null", None)),
        (calling(call("{x")), calling(call('{"arguments":"{x"}'))),
        (calling(call("[1]")), calling(call('{"arguments":"[1]"}'))),
        (
            calling({"id": "a", "type": "custom", "custom": {"name": "f", "input": "x"}}),
            calling(call('{"input":"x"}')),
        ),
    ],
)
def test_a_message_is_mended(sent, mended):
    assert may_need_mending(json.dumps([sent]).encode())
    assert mended_messages([sent]) == [mended]


def test_good_arguments_keep_their_text():
    chat = [calling(call('{ "x":  1.0 }'))]
    assert mended_messages(chat) == chat


def test_a_function_call_becomes_a_tool_call():
    asked = message("assistant", None, function_call=call()["function"])
    first, second = mended_messages([asked, message("function")])
    assert first == calling(call(call_id=second["tool_call_id"])) and second["role"] == "tool"


def template(each_message):
    return "{% for m in messages %}" + each_message + "{% endfor %}"


CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"
WHOLE = template("{{ m.content }}" + CALLS)
FIRST_SYSTEM = template("{{ m.content if loop.first or m.role != 'system' }}" + CALLS)
ONE_CALL = template("{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}")
SHORT_IDS = WHOLE + template("{{ raise_exception('id') if m.tool_call_id | length > 9 }}")
NO_CALLS = template("{{ m.content }}")
NO_TOOLS = template("{{ m.content if m.role != 'tool' }}")
HISTORY = [SYSTEM, USER, calling(call(), call(call_id="b")), result("b"), result("a"), SYSTEM]


@pytest.mark.parametrize("source", [WHOLE, "{{ 1 | unknown }}", "{{ raise_exception('no') }}"])
def test_a_template_with_no_known_limit_gets_the_history_as_it_is(source):
    assert template_limits(source) == TemplateLimits()
    assert mended_messages(HISTORY, source) == HISTORY


def test_system_messages_are_joined_for_a_template_that_shows_one():
    assert may_need_mending(json.dumps([USER, SYSTEM]).encode())
    assert mended_messages(HISTORY, FIRST_SYSTEM) == [message("system", "a\n\na"), *HISTORY[1:-1]]
    chat = [SYSTEM, message("developer", PARTS)]
    assert mended_messages(chat, FIRST_SYSTEM) == [message("system", PARTS * 2)]


def test_calls_are_parted_for_a_template_that_shows_one():
    chat = [calling(call(), call(call_id="b"), call(call_id="c")), result("a"), result("b"), USER]
    assert mended_messages(chat, ONE_CALL) == [
        *(calling(call()), result("a"), calling(call(call_id="b")), result("b")),
        *(calling(call(call_id="c")), USER),
    ]


def test_ids_are_shortened_for_a_template_that_refuses_others():
    asked, *results = mended_messages(HISTORY[2:5], SHORT_IDS)
    first, second = (each["id"] for each in asked["tool_calls"])
    assert results == [result(second), result(first)]
    assert first != second and len(first) == len(second) == 9


def test_calls_become_text_for_a_template_that_drops_them():
    chat, written = [calling(call()), result("a")], '{"name": "f", "arguments": {}}'
    tagged = message("assistant", f"<tool_call>\n{written}\n</tool_call>")
    assert mended_messages(chat, NO_CALLS) == [tagged, result("a")]
    assert mended_messages(chat, NO_TOOLS) == [tagged, USER]
    assert (
        mended_messages(chat, NO_CALLS + "<|tool_call|>")[0]["content"]
        == f"<|tool_call|>[{written}]"
    )


def test_calls_with_one_id_are_all_kept():
    chat = [calling(call(), call(), call()), *[result("a")] * 3]
    assert mended_messages(chat, ONE_CALL) == [calling(call()), result("a")] * 3


def test_results_join_the_users_turn_for_a_template_without_their_role():
    chat = [USER, calling(call(), call(call_id="b")), result("a"), result("b"), USER]
    assert mended_messages(chat, NO_TOOLS)[2:] == [message("user", "a\n\na\n\na")]


def test_calls_keep_null_content_for_a_template_that_shows_them_only_so():
    source = template("{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}")
    chat = [USER, calling(call()) | {"content": None}, result("a")]
    assert mended_messages(chat, source) == chat


_KEYS = ("role", "content", "tool_calls", "tool_call_id", "function_call", "refusal")
_WORDS = ("assistant", "system", "tool", "function", "custom", "id", "name", "arguments", "type")
_VALUES = st.recursive(
    st.sampled_from((None, 1, "", [call()], [call(), call()], *_WORDS)),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(_WORDS), inner),
    max_leaves=5,
)
_MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(_WORDS[:4]) | _VALUES}, optional=dict.fromkeys(_KEYS[1:], _VALUES)
)


@given(
    st.lists(_MESSAGES | _VALUES, max_size=3),
    st.sampled_from((FIRST_SYSTEM, ONE_CALL, SHORT_IDS, NO_TOOLS)),
)
def test_malformed_messages_raise_nothing_and_are_not_changed_in_place(messages, source):
    before = copy.deepcopy(messages)
    is_changed = mended_messages(messages, source) != before
    assert messages == before
    assert may_need_mending(json.dumps(messages).encode()) or not is_changed
