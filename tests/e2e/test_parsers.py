"""What the frontend's parsers make of a worker's outputs, with no parser flag."""

import json

import pytest

from tests.support.parrot import say

TOOLS = [{"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}]
TAGS = {"text": 'a </tool_call> "<think>" b'}
CALL = f"<tool_call>{json.dumps({'name': 'write', 'arguments': TAGS})}</tool_call>"
OPENS_REASONING = {"chat_template_kwargs": {"opens_reasoning": True}}


def streamed(graph, text, **options):
    with graph.client.chat.completions.stream(
        model=graph.model,
        messages=[{"role": "user", "content": say(text)}],
        **options,
    ) as stream:
        return stream.get_final_completion().choices[0]


def test_the_log_names_the_parsers(split_parrot):
    assert "Parsers: hermes for tool calls, qwen3 for reasoning" in split_parrot.output


def test_a_call_keeps_the_tags_in_its_strings(split_parrot):
    message = streamed(split_parrot, CALL, tools=TOOLS).message
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [TAGS]
    assert not message.content


def test_a_completion_and_a_chat_without_tools_keep_a_calls_text(split_parrot):
    assert split_parrot.complete(say(CALL), max_tokens=200).choices[0].text == CALL
    call = CALL.replace("<think>", "")
    assert streamed(split_parrot, call).message.content == call


@pytest.mark.parametrize("text", ['Send {"name": "Bob", "age": 3} now', "x = []", "<total> [1] "])
def test_json_in_an_answer_is_no_call(split_parrot, text):
    choice = streamed(split_parrot, text, tools=TOOLS, logprobs=True)
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    assert "".join(entry.token for entry in choice.logprobs.content) == text


def test_a_guided_answer_is_no_reasoning(split_parrot):
    options = {"extra_body": OPENS_REASONING | {"guided_choice": ["yes"]}}
    assert streamed(split_parrot, "", **options).message.content == "yes"
    prompt = split_parrot.complete("<think>", extra_body={"guided_choice": ["yes"]})
    assert prompt.choices[0].text == "yes"


def test_an_answer_in_a_response_format_is_no_call(split_parrot):
    text, json_object = '{"name": "Bob", "arguments": {}}', {"type": "json_object"}
    answer = split_parrot.chat(say(text), tools=TOOLS, response_format=json_object, max_tokens=99)
    assert json.loads(answer.choices[0].message.content) == json.loads(text)


def test_a_named_tool_is_called_in_a_prompt_that_opens_reasoning(split_parrot):
    named = {"type": "function", "function": {"name": "write"}}
    options = {"tools": TOOLS, "tool_choice": named, "extra_body": OPENS_REASONING}
    (call,) = streamed(split_parrot, "{}", **options).message.tool_calls
    assert (call.function.name, call.function.arguments) == ("write", "{}")


def test_a_history_that_the_frontend_would_refuse_is_served(split_parrot):
    call = {"id": "a", "type": "custom", "custom": {"name": "write", "input": "x"}}
    messages = [
        {"role": "developer", "content": None},
        {"role": "assistant", "tool_calls": [call], "reasoning": "a", "reasoning_content": "a"},
        {"role": "tool", "tool_call_id": "a", "content": None},
        {"role": "assistant", "function_call": {"name": "write", "arguments": '{"text'}},
        {"role": "function", "name": "write", "content": say("Done.")},
    ]
    answer = split_parrot.client.chat.completions.create(
        model=split_parrot.model, messages=messages
    )
    assert answer.choices[0].message.content == "Done."
