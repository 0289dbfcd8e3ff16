"""Every request feature, split and unsplit: cold and warm, alone and under load."""

import json
import re
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jsonschema
import pytest

from tests.support.parrot import say
from tests.support.replies import ask

BLOCK = 32
# Each is longer than a block, so that a second request finds some of it cached.
STORY = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, wrote down the weather, "
    "and counted the ships that passed the rocks. He counted: one, two, one, two, one, two, one,"
)
QUESTION = "What is the capital of France?"
ORDER = "Please do exactly what it says here. "
ONE, TWO, COMMA = 582, 827, 28  # " one", " two" and "," in SmolLM2's vocabulary

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "capital": {"type": "boolean"}},
    "required": ["city", "capital"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "locate", "parameters": CITY}}]
CALL = '<tool_call>{"name": "locate", "arguments": {"city": "Rome", "capital": true}}</tool_call>'
GREEDY_STORY = " two, one, two, one,"


class Case(NamedTuple):
    fields: dict
    took_effect: Callable  # so that two graphs which both ignore a feature do not pass
    parrot: bool = False


def story(took_effect, **fields):
    return Case({"prompt": STORY, "max_tokens": 8} | fields, took_effect)


def sampled(**fields):
    return story(differs, **{"temperature": 2.0, "seed": 5} | fields)


def question(took_effect, **fields):
    return Case({"chat": QUESTION, "max_tokens": 24} | fields, took_effect)


def recited(text, took_effect, **fields):
    return Case({"chat": ORDER + say(text), "max_tokens": 200} | fields, took_effect, parrot=True)


def differs(reply):
    return reply.text != GREEDY_STORY


def ends(text, finish, tokens):
    return lambda r: (r.text, r.choices[0].finish, r.completion_tokens) == (text, finish, tokens)


def has_logprobs(alternatives):
    def check(reply):
        rows = [row for choice in reply.choices for row in choice.logprobs]
        return len(rows) == reply.completion_tokens and min(map(len, rows)) == 1 + alternatives

    return check


def is_city(text):
    return jsonschema.Draft202012Validator(CITY).is_valid(json.loads(text))


def calls_locate(reply):
    name, arguments = reply.choices[0].calls[0]
    return name == "locate" and is_city(arguments)


def reasons(reply):
    return (reply.choices[0].reasoning, reply.text) == ("Let me see.", "Rome.")


def all_differ(count):
    return lambda reply: len({choice.text for choice in reply.choices}) == count


SCHEMA_FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
NAMED_TOOL = {"type": "function", "function": {"name": "locate"}}
CASES = {
    "greedy": story(ends(GREEDY_STORY, "length", 8)),
    "streamed": story(ends(GREEDY_STORY, "length", 8), stream=True),
    "max_tokens-1": story(ends(" two", "length", 1), max_tokens=1),
    "max_tokens-2": story(ends(" two,", "length", 2), max_tokens=2),
    "no-max_tokens": question(lambda r: r.choices[0].finish == "stop", max_tokens=None),
    "temperature": sampled(),
    "negative-seed": sampled(seed=-5),
    "top_p": sampled(top_p=0.6),
    "top_k": story(lambda r: not differs(r), temperature=2.0, seed=5, top_k=1),
    "top_k-40": sampled(top_k=40),
    "min_p": story(lambda r: not differs(r), temperature=2.0, seed=5, min_p=0.99),
    "presence_penalty": story(differs, presence_penalty=2),
    "frequency_penalty": story(
        lambda r: r.text != GREEDY_STORY * 2, frequency_penalty=2, max_tokens=16
    ),
    "repetition_penalty": story(differs, repetition_penalty=2),
    "n": story(all_differ(3), n=3, temperature=2.0, seed=5),
    "n-streamed-logprobs": story(
        has_logprobs(1), n=2, temperature=1.5, seed=5, logprobs=1, stream=True
    ),
    "n-stop": story(
        lambda r: [c.text for c in r.choices] == [" two, "] * 2,
        n=2,
        stop="one",
        temperature=0.01,
        seed=5,
    ),
    "stop-string": story(ends(" two, ", "stop", 3), stop="one"),
    "stop-string-from-first-token": story(ends(" t", "stop", 2), stop="wo,", stream=True),
    "stop-token": story(ends(" two,", "stop", 3), stop_token_ids=[ONE]),
    "stop-token-first": story(ends("", "stop", 1), stop_token_ids=[TWO]),
    "banned-first-token": story(lambda r: " two" not in r.text, bad_words_token_ids=[[TWO]]),
    "banned-phrase": story(
        lambda r: r.text.startswith(" two") and " two," not in r.text,
        bad_words_token_ids=[[TWO, COMMA]],
    ),
    "allowed-tokens": story(ends(" one" * 8, "length", 8), allowed_token_ids=[ONE]),
    "logprobs": story(has_logprobs(5), logprobs=5),
    "logprobs-alone": story(has_logprobs(0), logprobs=0, max_tokens=1),
    "chat-logprobs": question(has_logprobs(3), logprobs=True, top_logprobs=3),
    "chat-logprobs-streamed": question(has_logprobs(3), logprobs=True, top_logprobs=3, stream=True),
    "json_object": question(
        lambda r: r.text.startswith("{"), response_format={"type": "json_object"}
    ),
    "json_schema": question(lambda r: is_city(r.text), response_format=SCHEMA_FORMAT),
    "json_schema-n": question(
        lambda r: all(is_city(c.text) for c in r.choices),
        response_format=SCHEMA_FORMAT,
        n=2,
        temperature=1.5,
        seed=5,
    ),
    "regex": question(lambda r: re.fullmatch(r"\d{3}-[xy]", r.text), guided_regex=r"[0-9]{3}-[xy]"),
    "choice": question(lambda r: r.text in ("Köln", "Nice"), guided_choice=["Köln", "Nice"]),
    "grammar": question(
        lambda r: re.fullmatch(r"\(+x\)+", r.text), guided_grammar='root ::= "(" ("x" | "(x)") ")"'
    ),
    "eos-first": recited("", ends("", "stop", 1)),
    "min_tokens": recited("", lambda r: r.completion_tokens == 5, min_tokens=4),
    "ignore_eos": recited("hi", ends("hi", "length", 9), ignore_eos=True, max_tokens=9),
    "logits-processor": recited("Ahoy!", ends("Ahoy!", "stop", 6)),
    "template": recited(
        "a",
        lambda r: r.prompt_tokens == len(f"tool locate\nuser> {ORDER}{say('a')}\nassistant>"),
        tools=TOOLS,
    ),
    "tool-call": recited(CALL, calls_locate, tools=TOOLS),
    "tool-call-streamed": recited(CALL, calls_locate, tools=TOOLS, stream=True),
    "tool-named": recited("no", calls_locate, tools=TOOLS, tool_choice=NAMED_TOOL),
    "tool-required": recited("no", calls_locate, tools=TOOLS, tool_choice="required"),
    "reasoning": recited("<think>Let me see.</think>Rome.", reasons),
    "reasoning-streamed": recited("<think>Let me see.</think>Rome.", reasons, stream=True),
    "reasoning-then-call": recited(
        f"<think>Hm.</think>{CALL}",
        lambda r: r.choices[0].reasoning == "Hm." and calls_locate(r),
        tools=TOOLS,
    ),
}


@pytest.fixture(scope="module")
def graphs_for(split_graph, unsplit_graph, split_parrot, unsplit_parrot):
    yield (
        lambda case: (split_parrot, unsplit_parrot) if case.parrot else (split_graph, unsplit_graph)
    )
    for graph in (split_graph, unsplit_graph, split_parrot, unsplit_parrot):
        graph.wait_until_idle()
    for graph in (split_graph, split_parrot):
        assert graph.metrics("decode-0").value("baton_prompt_tokens_total", source="computed") == 0


def cold_then_warm(graph, case):
    salt = uuid.uuid4().hex
    return [ask(graph, **case.fields, cache_salt=salt) for _ in range(2)]


def run_side_by_side(cases, graphs_for):
    with ThreadPoolExecutor(2 * len(cases)) as threads:
        return [
            [threads.submit(cold_then_warm, graph, case) for graph in graphs_for(case)]
            for case in cases
        ]


@pytest.fixture(scope="module")
def under_load(graphs_for):
    """Every case at once."""
    return dict(zip(CASES, run_side_by_side(CASES.values(), graphs_for), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_no_client_can_tell(name, graphs_for, under_load):
    case = CASES[name]
    (alone,) = run_side_by_side([case], graphs_for)
    pairs = [future.result() for future in (*alone, *under_load[name])]
    expected = pairs[1][0]  # unsplit, alone and cold
    assert case.took_effect(expected), expected
    for cold, warm in pairs:
        assert cold == warm == expected
        assert cold.cached_tokens == 0
        assert warm.cached_tokens == (warm.prompt_tokens - 1) // BLOCK * BLOCK > 0
