"""Each client streams a call, runs the tool, and sends back the history in its own shape."""

import json

import anthropic

from tests.support.parrot import say

ARGUMENTS = {"city": "Rome"}
CALL = f"<tool_call>{json.dumps({'name': 'weather', 'arguments': ARGUMENTS})}</tool_call>"
QUESTION = say(f"<think>Hm.</think>{CALL}")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ANSWER = "Sun in Rome."  # the parrot says it only if the tool's result reaches its prompt


def weather(city: str) -> str:
    """The weather in a city."""
    return say(f"Sun in {city}.")


def test_openai(split_parrot):
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]

    def answer():
        options = {"model": split_parrot.model, "messages": messages, "tools": tools}
        with split_parrot.client.chat.completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0]

    first = answer()
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "Hm.")
    result = weather(**json.loads(call.function.arguments))
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert answer().message.content == ANSWER


def test_anthropic(split_parrot):
    client = anthropic.Anthropic(base_url=split_parrot.url, api_key="unused", max_retries=0)
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"name": "weather", "input_schema": SCHEMA}]

    def answer():
        options = {"model": split_parrot.model, "messages": messages, "tools": tools}
        with client.messages.stream(**options, max_tokens=200) as stream:
            return stream.get_final_message()

    first = answer()
    use = first.content[-1]
    assert (first.stop_reason, use.input) == ("tool_use", ARGUMENTS)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": weather(**use.input)}
    messages += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    assert answer().content[-1].text == ANSWER


def test_langchain(split_parrot, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")  # it wins over a developer's own setting
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    url, runnable = f"{split_parrot.url}/v1", tool(weather)
    model = ChatOpenAI(model=split_parrot.model, base_url=url, api_key="unused", max_retries=0)
    messages = [HumanMessage(QUESTION)]

    def answer():
        head, *rest = model.bind_tools([runnable]).stream(messages)
        return sum(rest, head)

    first = answer()
    (call,) = first.tool_calls
    messages += [first, runnable.invoke(call)]
    assert answer().content == ANSWER


async def test_pydantic_ai(split_parrot):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{split_parrot.url}/v1", api_key="unused")
    model = OpenAIChatModel(split_parrot.model, provider=provider)
    agent = Agent(model, instructions="Be brief.", tools=[weather])
    async with provider.client, agent.run_stream(QUESTION) as run:
        assert await run.get_output() == ANSWER
