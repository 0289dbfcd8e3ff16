"""The API against outside references: `transformers`, a schema validator, and real clients."""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import jsonschema
import openai
import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.graphs import SMOL
from tests.support.parrot import say
from tests.support.replies import ask

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 1, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}


@pytest.mark.quick
def test_logprobs_equal_those_of_transformers(split_graph):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    text = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(text)
    # They are the model's own, so the temperature and the penalty must not show in them.
    options = {"max_tokens": 6, "temperature": 1.5, "seed": 3, "frequency_penalty": 1}
    chat = split_graph.chat(QUESTION[0]["content"], logprobs=True, top_logprobs=4, **options)
    output = [entry.token_id for entry in chat.choices[0].logprobs.content]
    with torch.no_grad():
        logits = model(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]
    expected = [
        [row[token].item(), *row.topk(4).values.tolist()]
        for token, row in zip(output, logits.log_softmax(-1), strict=True)
    ]
    for reply in (
        ask(split_graph, chat=QUESTION[0]["content"], logprobs=True, top_logprobs=4, **options),
        ask(split_graph, prompt=prompt, logprobs=4, **options),
    ):
        for actual, wanted in zip(reply.choices[0].logprobs, expected, strict=True):
            assert actual[:5] == pytest.approx(wanted, abs=1e-3)


def test_fifty_sampled_answers_follow_their_schema(split_graph):
    response_format = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}

    def invent(seed):
        fields = {"temperature": 1.2, "seed": seed, "response_format": response_format}
        return ask(split_graph, chat="Invent a person.", max_tokens=200, **fields).text

    with ThreadPoolExecutor(50) as threads:
        answers = list(threads.map(invent, range(50)))
    for answer in answers:
        jsonschema.validate(json.loads(answer), PERSON)
    assert len(set(answers)) > 40


def test_choices_share_one_prompt_and_usage_agrees_with_the_metrics(split_parrot):
    def counters():
        prefill, decode = map(split_parrot.metrics, ("prefill-0", "decode-0"))
        return [
            prefill.value("baton_prompt_tokens_total", source="computed"),
            decode.value("baton_prompt_tokens_total"),
            decode.value("baton_kv_transfers_total"),
            decode.value("baton_generated_tokens_total"),
        ]

    before, prompt = counters(), say("abc").rjust(70)
    reply = ask(
        split_parrot, prompt=prompt, n=4, max_tokens=9, temperature=1, cache_salt=uuid.uuid4().hex
    )
    assert (reply.prompt_tokens, reply.completion_tokens) == (70, 16)
    assert [now - then for now, then in zip(counters(), before, strict=True)] == [70, 70, 1, 16]


def test_a_salt_keeps_tenants_apart_on_both_workers(split_parrot):
    def cached_on_decode():
        return split_parrot.metrics("decode-0").value("baton_prompt_tokens_total", source="cached")

    prompt, seen = uuid.uuid4().hex * 2 + say("abc"), []
    for salt in ("one", "two", None, "one"):
        before = cached_on_decode()
        reply = ask(split_parrot, prompt=prompt, max_tokens=9, cache_salt=salt)
        seen.append((reply.cached_tokens, cached_on_decode() - before))
    assert seen == [(0, 0), (0, 0), (0, 0), (64, 64)]


def test_without_max_tokens_an_answer_may_fill_the_context(split_parrot):
    reply = ask(split_parrot, prompt="x" * 2040, max_tokens=None, ignore_eos=True)
    assert (reply.completion_tokens, reply.choices[0].finish) == (8, "length")


def test_without_max_tokens_an_answer_may_fill_a_pool_that_is_smaller(tiny_graph):
    reply = ask(tiny_graph, prompt="x" * 1530, max_tokens=None, ignore_eos=True)
    assert (reply.completion_tokens, reply.choices[0].finish) == (7, "length")


REFUSALS = {
    "empty": ({"prompt": ""}, ["empty"]),
    "beyond-context": ({"prompt": "x" * 3000}, ["3000", "2048"]),
    "answer-beyond-context": ({"prompt": "x" * 2000, "max_tokens": 100}, ["2100", "2048"]),
    "beyond-pool": ({"prompt": "x" * 1700}, ["1700", "1536"]),
    "answer-beyond-pool": ({"prompt": "x" * 1500, "max_tokens": 100}, ["1500", "100", "1536"]),
    "vocabulary": ({"prompt": [5, 70000]}, ["70000", "0 to 258"]),
    "stop-vocabulary": ({"stop_token_ids": [70000]}, ["70000", "0 to 258"]),
    "temperature": ({"temperature": 7}, ["7", "between 0 and 2"]),
    "max_tokens": ({"max_tokens": 0}, ["got 0"]),
    "min_tokens": ({"min_tokens": 50}, ["50", "at most 4"]),
    "regex": ({"guided_regex": "("}, ["unclosed group"]),
    "schema": ({"guided_json": {"type": "nope"}}, ["nope"]),
    "grammar": ({"guided_grammar": "root ::= missing"}, ["grammar guide is not valid"]),
    "nothing-left": ({"allowed_token_ids": [5], "bad_words_token_ids": [[5]]}, ["no next token"]),
    "best_of": ({"best_of": 3}, ["best_of"]),
    "ticket": ({"prefill_result": {"disaggregated_params": {"ticket": ""}}}, ["prefill_result"]),
    "ticket-in-nvext": ({"nvext": {"disaggregated_params": {}}}, ["disaggregated_params"]),
    "probe": ({"_HEALTH_CHECK": True}, ["_HEALTH_CHECK"]),
}


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_is_a_400_with_its_numbers_and_disturbs_nobody(tiny_graph, name, stream):
    fields, words = REFUSALS[name]
    neighbour = tiny_graph.complete(
        "hi", max_tokens=30, stream=True, extra_body={"ignore_eos": True}
    )
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(tiny_graph, **{"prompt": "hi", "max_tokens": 4, "stream": stream} | fields)
    assert [word for word in words if word not in refusal.value.response.text] == []
    assert list(neighbour)[-1].choices[0].finish_reason == "length"
    tiny_graph.wait_until_idle()


def test_openai_parses_into_a_pydantic_model(split_graph):
    class Answer(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        certain: bool

    reply = split_graph.client.chat.completions.parse(
        model=SMOL, messages=QUESTION, response_format=Answer, temperature=0
    )
    assert reply.choices[0].message.parsed.city == "Paris"


def test_openai_responses(split_parrot):
    options = {"model": split_parrot.model, "input": say("Ahoy!")}
    response = split_parrot.client.responses.create(**options)
    assert (response.output_text, response.usage.output_tokens) == ("Ahoy!", 6)
    events = split_parrot.client.responses.create(**options, stream=True)
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == "Ahoy!"


def test_anthropic_messages(split_parrot):
    client = anthropic.Anthropic(base_url=split_parrot.url, api_key="unused", max_retries=0)

    def options(text):
        messages = [{"role": "user", "content": say(text)}]
        return {"model": split_parrot.model, "max_tokens": 99, "messages": messages}

    message = client.messages.create(**options("Ahoy!"))
    assert (message.content[0].text, message.stop_reason) == ("Ahoy!", "end_turn")
    assert message.usage.output_tokens == 6
    with client.messages.stream(**options("Ahoy!")) as stream:
        assert "".join(stream.text_stream) == "Ahoy!"
    call = '<tool_call>{"name": "greet", "arguments": {"name": "Baton"}}</tool_call>'
    tools = [{"name": "greet", "input_schema": PERSON}]
    (use,) = client.messages.create(**options(call), tools=tools).content
    assert (use.type, use.name, use.input) == ("tool_use", "greet", {"name": "Baton"})


def test_a_worker_that_lags_loses_no_text_between_tool_calls(unsplit_parrot):
    call = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    prompt, worker = say(f"ok {call} x {call} y {call} end"), unsplit_parrot.process_of("worker-0")
    stream = unsplit_parrot.chat(prompt, tools=tools, stream=True, max_tokens=250)
    chunks = [next(stream)]
    worker.suspend()  # its engine goes on
    time.sleep(1)
    worker.resume()
    choices = [choice for chunk in (*chunks, *stream) for choice in chunk.choices]
    assert "".join(choice.delta.content or "" for choice in choices) == "ok  x  y  end"
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["tool_calls"]
