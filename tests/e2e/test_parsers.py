"""What the frontend's parsers make of a worker's outputs, with no parser flag."""

import json

import pytest

from baton.gateways.fields.history import mended_messages
from baton.runtime.gateway_link import CHAT_KIND, WITH_TOOLS, WITHOUT_TOOLS, metadata_header
from tests.support.graphs import openai_client
from tests.support.parrot import say

TOOLS = [{"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}]
TAGS = {"text": 'a </tool_call> "<think>" b'}
CALL = f"<tool_call>{json.dumps({'name': 'write', 'arguments': TAGS})}</tool_call>"
OPENS_REASONING = {"chat_template_kwargs": {"opens_reasoning": True}}


def streamed(graph, text, kind, **options):
    """The first choice, from the frontend itself when it is asked as a gateway asks it."""
    with openai_client(graph.bare_url).chat.completions.stream(
        model=graph.model,
        messages=[{"role": "user", "content": say(text)}],
        extra_headers={metadata_header(CHAT_KIND): kind} if kind else {},
        **options,
    ) as stream:
        return stream.get_final_completion().choices[0]


def test_the_log_names_the_parsers(split_parrot):
    assert "Parsers: hermes for tool calls, qwen3 for reasoning" in split_parrot.output


def test_a_call_keeps_the_tags_in_its_strings(split_parrot):
    message = streamed(split_parrot, CALL, WITH_TOOLS, tools=TOOLS).message
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [TAGS]
    assert not message.content


def test_a_completion_and_a_chat_without_tools_keep_a_calls_text(split_parrot):
    assert split_parrot.complete(say(CALL), max_tokens=200).choices[0].text == CALL
    call = CALL.replace("<think>", "")
    assert streamed(split_parrot, call, WITHOUT_TOOLS).message.content == call


@pytest.mark.parametrize("text", ['Send {"name": "Bob", "age": 3} now', "x = []", "<total> [1] "])
def test_json_in_an_answer_is_no_call(split_parrot, text):
    choice = streamed(split_parrot, text, WITH_TOOLS, tools=TOOLS, logprobs=True)
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    assert "".join(entry.token for entry in choice.logprobs.content) == text


def test_a_guided_answer_is_no_reasoning(split_parrot):
    options = {"extra_body": OPENS_REASONING | {"guided_choice": ["yes"]}}
    assert streamed(split_parrot, "", WITHOUT_TOOLS, **options).message.content == "yes"
    prompt = split_parrot.complete("<think>", extra_body={"guided_choice": ["yes"]})
    assert prompt.choices[0].text == "yes"


def test_a_named_tool_is_called_in_a_prompt_that_opens_reasoning(split_parrot):
    named = {"type": "function", "function": {"name": "write"}}
    options = {"tools": TOOLS, "tool_choice": named, "extra_body": OPENS_REASONING}
    (call,) = streamed(split_parrot, "{}", None, **options).message.tool_calls
    assert (call.function.name, call.function.arguments) == ("write", "{}")


def test_the_frontend_takes_a_mended_history(split_parrot):
    call = {"id": "a", "type": "custom", "custom": {"name": "write", "input": "x"}}
    messages = [
        {"role": "developer", "content": None},
        {"role": "assistant", "tool_calls": [call], "reasoning": "a", "reasoning_content": "a"},
        {"role": "tool", "tool_call_id": "a", "content": None},
        {"role": "assistant", "function_call": {"name": "write", "arguments": '{"text'}},
        {"role": "function", "name": "write", "content": say("Done.")},
    ]
    chats = openai_client(split_parrot.bare_url).chat.completions
    answer = chats.create(model=split_parrot.model, messages=mended_messages(messages))
    assert answer.choices[0].message.content == "Done."
