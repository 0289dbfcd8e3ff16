"""A split graph through real Dynamo, on the fake and on TensorRT-LLM itself where it imports.

The older release of the fake goes through Dynamo in test_trtllm_roles.py.
"""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support.forward_passes import check_one_split_request
from tests.support.gateways import GatewayClient
from tests.support.graphs import LETTERS, openai_client, running_graph, split, unsplit
from tests.support.processes import wait_until, wait_until_gone
from tests.support.trtllm import CURRENT, EVERY_RELEASE, LEGACY, REAL, REAL_MODEL, fake_environment

ARGS = {"engine": "trtllm", "device": None, "max-seq-len": 2048, "engine-freeze-seconds": 0}
PROMPT = list(range(10, 110))
EXACT = {"max_tokens": 20, "extra_body": {"ignore_eos": True}}
RELEASES = [release for release in EVERY_RELEASE if release != LEGACY]


@contextlib.contextmanager
def split_graph_on(release, folder, tiny_model):
    violations = folder / "violations"
    env = fake_environment(release) | {"FAKE_TRTLLM_VIOLATIONS": violations}
    # Dynamo follows a trace only while it logs JSON or exports spans.
    env |= {"FAKE_TRTLLM_CALLS": folder / "calls", "DYN_LOGGING_JSONL": "1"}
    model = REAL_MODEL if release == REAL else tiny_model
    with running_graph(folder, model, split(ARGS), env=env) as graph:
        yield graph
    assert not violations.exists(), violations.read_text()


@pytest.fixture(scope="module", params=RELEASES)
def graph(request, tmp_path_factory, tiny_model):
    with split_graph_on(request.param, tmp_path_factory.mktemp("trtllm"), tiny_model) as graph:
        yield graph


def transfers(graph, outcome):
    return graph.metrics("decode-0").value("baton_kv_transfers_total", outcome=outcome)


def test_a_prompt_is_transferred_and_its_cache_is_reported(graph):
    before = transfers(graph, "ok")
    cold, warm = [graph.complete(PROMPT, **EXACT) for _ in range(2)]
    assert (cold.usage.completion_tokens, cold.choices[0].finish_reason) == (20, "length")
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert 96 <= warm.usage.prompt_tokens_details.cached_tokens < len(PROMPT)
    assert transfers(graph, "ok") == before + 2
    graph.wait_until_idle()
    wait_until(lambda: "trtllm_request_success" in graph.metrics("decode-0").text, "its own series")


def test_several_choices_are_a_400(graph):
    with pytest.raises(openai.BadRequestError, match="n is 2"):
        graph.complete(PROMPT, n=2, temperature=1, max_tokens=4)


def test_a_client_that_leaves_frees_both_sides(graph):
    def generated():
        return graph.metrics("decode-0").value("baton_generated_tokens_total")

    before = generated()
    with graph.complete(PROMPT[5:], stream=True, **EXACT | {"max_tokens": 1900}) as stream:
        next(iter(stream))
    graph.wait_until_idle()
    assert 0 < generated() - before < 1900


def test_prompt_logprobs_are_those_with_which_the_tokens_were_generated(graph):
    fields = {"nvext": {"extra_fields": ["completion_token_ids", "prompt_logprobs"]}}
    prompt = PROMPT[7:]
    answer = graph.complete(prompt, max_tokens=6, extra_body=fields | LETTERS)
    token_ids = answer.nvext["completion_token_ids"]
    before = transfers(graph, "ok")
    scored = graph.complete(
        prompt + token_ids, max_tokens=2, extra_body=fields | LETTERS | {"prompt_logprobs": 2}
    )
    assert transfers(graph, "ok") == before + 1
    first, *positions = scored.nvext["prompt_logprobs"]
    assert first is None and len(positions) == len(prompt) + 5
    assert all(len(position) in (2, 3) for position in positions)
    assert all(str(token) in p for token, p in zip(prompt[1:] + token_ids, positions, strict=True))
    unmasked = graph.complete(prompt, max_tokens=1, logprobs=1, extra_body=fields)
    likeliest = positions[len(prompt) - 1][str(unmasked.nvext["completion_token_ids"][0])]
    expected = unmasked.choices[0].logprobs.token_logprobs[0]
    assert (likeliest["logprob"], likeliest["rank"]) == (pytest.approx(expected, abs=1e-5), 1)


def test_a_chat_that_ends_at_a_stop_string_keeps_its_prompt_logprobs(graph):
    text = graph.chat("hi", max_tokens=8, extra_body=LETTERS).choices[0].message.content
    options = LETTERS | {"prompt_logprobs": 0}
    stopped = graph.chat("hi", max_tokens=8, stop=[text[4]], extra_body=options)
    assert stopped.choices[0].finish_reason == "stop"
    assert len(stopped.prompt_logprobs) == stopped.usage.prompt_tokens


def test_echo_is_refused_without_a_gateway_and_works_through_one(graph):
    with (
        openai_client(graph.bare_url) as bare,
        pytest.raises(openai.BadRequestError, match="gateway"),
    ):
        bare.completions.create(model=graph.model, prompt="hi", echo=True, max_tokens=4)
    body = {"model": graph.model, "prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": 0}
    (choice,) = GatewayClient(graph.port).post("/v1/completions", body).json()["choices"]
    first, *values = choice["logprobs"]["token_logprobs"]
    assert first is None and len(values) == len(PROMPT) - 1 and max(values) <= 0


def test_the_stop_reason_is_the_clients_token_and_not_the_end_of_text(graph):
    fields = {"nvext": {"extra_fields": ["stop_reason"]}}
    stop = {"allowed_token_ids": [70], "stop_token_ids": [70]}
    assert graph.complete("hi", extra_body=fields | stop).nvext == {"stop_reason": 70}
    ended = graph.complete("hi", extra_body=fields | {"allowed_token_ids": [2]})
    assert ended.choices[0].finish_reason == "stop" and not ended.model_extra.get("nvext")


def test_priority_and_the_trace_reach_both_engines(graph):
    if graph.model == REAL_MODEL:
        pytest.skip("only the fake records its calls")
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    graph.complete(
        "hi",
        max_tokens=2,
        extra_body={"nvext": {"agent_hints": {"priority": 100}}, "ignore_eos": True},
        extra_headers={"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"},
    )
    lines = graph.path.with_name("calls").read_text().splitlines()
    calls = [json.loads(line) for line in lines if f'"traceparent": "00-{trace_id}-' in line]
    assert [(call["kind"], call["priority"]) for call in calls] == [
        ("context_only", 0.75),
        ("generation_only", 0.75),
    ]


def test_dynamos_planner_can_read_each_step(graph):
    check_one_split_request(graph, list(range(150, 200)))


@pytest.mark.parametrize("release", RELEASES)
def test_prefill_outlives_its_last_pull_and_decode_then_answers_alike(
    release, tmp_path, tiny_model
):
    prompts = [PROMPT[-length:] for length in (1, 31, 32, 33)]
    with split_graph_on(release, tmp_path, tiny_model) as graph, ThreadPoolExecutor() as pool:

        def answer(prompt):
            return graph.complete(prompt, **EXACT).choices[0].text

        texts = list(map(answer, prompts))
        graph.wait_until_idle()
        prefill, (engine,) = graph.process_of("prefill-0"), graph.process_of("decode-0").children()
        engine.suspend()
        late = pool.submit(answer, prompts[-1])
        wait_until(lambda: graph.metrics("prefill-0").busy().keys() == {"active"}, "a ticket")
        prefill.terminate()
        with pytest.raises(psutil.TimeoutExpired):
            prefill.wait(2)
        engine.resume()
        assert late.result() == texts[-1]
        assert (transfers(graph, "ok"), transfers(graph, "recomputed")) == (len(prompts) + 1, 0)
        wait_until_gone([prefill])
        assert "Out of time to drain" not in graph.output
        assert list(map(answer, prompts)) == texts
        assert graph.metrics("decode-0").value("baton_prompt_tokens_total", source="computed") > 0


def test_a_fatal_error_ends_the_worker_with_a_failure(tmp_path, tiny_model):
    workers = unsplit(ARGS, restart="never")
    with running_graph(tmp_path, tiny_model, workers, env=fake_environment(CURRENT)) as graph:
        with pytest.raises(openai.APIStatusError):
            graph.complete([13] * 13, max_tokens=4)  # the fake's FATAL_PROMPT
        graph.wait_for_output("the engine died: EngineDeadError", seconds=30)
        graph.wait_for_output("status 1", seconds=30)
