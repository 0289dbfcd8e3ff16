"""`LLM` beside a served model, and `baton.serve`."""

import re
import tempfile

import openai
import psutil
import pytest

import baton
from tests.support.doc_examples import example, replaced, run_example
from tests.support.graphs import LETTERS, SMOL, unsplit
from tests.support.processes import wait_until_gone

PROMPTS = ["Hello", "Grüße, 世界", "a<|im_end|>b \N{REPLACEMENT CHARACTER}"]
STOPS = {"stop": ["ab", "q", "zz"]} | LETTERS


@pytest.fixture(scope="module")
def llm(tiny_model):
    with baton.LLM(tiny_model, device="cpu") as llm:
        yield llm


def served(graph, prompt, options):
    options = {"max_tokens": 40, "temperature": 1, "seed": 3} | options
    return graph.complete(prompt, extra_body=options).choices[0].text


@pytest.mark.parametrize(
    "options",
    [
        {},  # random bytes, so most characters are broken or arrive in parts
        {"temperature": 0},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
        {"top_k": -1, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
        {"allowed_token_ids": [0, 1, 70], "skip_special_tokens": False},
        {"allowed_token_ids": [0, 1, 2, 70, 71], "min_tokens": 6},
        {"allowed_token_ids": [2, 70, 71], "ignore_eos": True, "stop": "d"},
        {"stop_token_ids": [70, 71, 72]} | LETTERS,
        {"stop": ["de", "eed"], "allowed_token_ids": [70, 71, 72]},
        {"stop": "dx", "allowed_token_ids": [70]},
        *({"stop": "dd", "allowed_token_ids": [70], "min_tokens": n} for n in (1, 2)),
        STOPS | {"include_stop_str_in_output": True},
        {"bad_words_token_ids": [[70, 70]], "allowed_token_ids": [70, 71]},
        {"guided_regex": "[0-9]{3}-[a-c]+"},
        {"guided_choice": ["yes", "no"]},
        {"guided_json": {"type": "boolean"}},
    ],
    ids=str,
)
def test_the_text_is_that_of_a_served_request(llm, tiny_graph, options):
    expected = [served(tiny_graph, prompt, options) for prompt in PROMPTS]
    options = {"max_length": 40, "seed": 3} | options
    assert llm.generate(PROMPTS, **options) == expected
    assert "".join(llm.stream(PROMPTS[0], **options)) == expected[0]


@pytest.mark.quick
def test_a_chat_is_that_of_a_served_request(llm, tiny_graph):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    for content in ("Hello", parts):
        expected = tiny_graph.chat(content, max_tokens=20, extra_body=LETTERS).choices[0].message
        messages = [{"role": "user", "content": content}]
        assert llm.chat(messages, 20, 0, **LETTERS) == expected.content
        assert "".join(llm.stream_chat(messages, 20, 0, **LETTERS)) == expected.content


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2.5},
        {"repetition_penalty": 2.5},
        {"top_p": 1.5},
        {"top_k": -2},
        {"max_tokens": 0},
        {"max_tokens": 5000},
        {"guided_regex": "("},
    ],
    ids=str,
)
def test_what_a_server_refuses_is_refused(llm, tiny_graph, options):
    with pytest.raises(openai.BadRequestError):
        served(tiny_graph, "Hello", options)
    with pytest.raises(baton.BatonError):
        llm.generate("Hello", **options)


def test_the_pages_example_runs_and_needs_no_close(tiny_model):
    """It also leaves a stream running as the interpreter exits."""
    headings = ("Run a model inside Python", "Sample and score", "Update the weights")
    code = "".join(example("guides/clients.md", each, "python") for each in headings)
    code += "left = llm.stream('Hi', 1500, ignore_eos=True); next(left); print('the end')"
    printed = run_example(code, "python", {SMOL: tiny_model}, {"BATON_DEVICE": "cpu"})
    assert printed.startswith("[") and printed.endswith("the end\n")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Where this process makes its temporary folders."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("BATON_DEVICE", "cpu")
    return tmp_path


async def test_the_pages_graph_answers_and_leaves_nothing(scratch, tiny_model):
    before, family, printed = set(psutil.Process().children(recursive=True)), [], []

    def note(text):
        printed.append(text)
        family.extend(set(psutil.Process().children(recursive=True)) - before)

    code = replaced(
        example("guides/clients.md", "Use an OpenAI client", "python"), {SMOL: tiny_model}
    )
    exec(code, {"print": note})
    assert len(printed) == 1 and len(family) >= 4
    wait_until_gone(family)
    assert list(scratch.iterdir()) == []


def test_a_failed_start_gives_its_cause_and_leaves_nothing(scratch):
    graph = {"model": scratch / "absent", "workers": unsplit()}
    cause = re.escape(f"{scratch}/absent does not exist")
    with pytest.raises(baton.BatonError, match=cause), baton.serve(graph):
        pytest.fail("the graph started")
    assert list(scratch.iterdir()) == []
