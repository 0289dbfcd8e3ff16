"""A split graph through real Dynamo, on the fake and on TensorRT-LLM itself where it imports.

The older release of the fake goes through Dynamo in test_trtllm_roles.py.
"""

import openai
import pytest

from tests.support.graphs import running_graph, split, unsplit
from tests.support.processes import wait_until
from tests.support.trtllm import CURRENT, EVERY_RELEASE, LEGACY, REAL, REAL_MODEL, fake_environment

ARGS = {"engine": "trtllm", "device": None, "max-seq-len": 2048}
PROMPT = list(range(10, 110))
EXACT = {"max_tokens": 20, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module", params=[each for each in EVERY_RELEASE if each != LEGACY])
def graph(request, tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("trtllm")
    violations = folder / "violations"
    env = fake_environment(request.param) | {"FAKE_TRTLLM_VIOLATIONS": violations}
    model = REAL_MODEL if request.param == REAL else tiny_model
    with running_graph(folder, model, split(ARGS), env=env) as graph:
        yield graph
    assert not violations.exists(), violations.read_text()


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
    with graph.complete(PROMPT[5:], stream=True, **EXACT | {"max_tokens": 1900}) as stream:
        next(iter(stream))
    graph.wait_until_idle()


def test_split_equals_unsplit_once_decode_serves_alone(graph):
    """Last, because it takes the prefill worker away."""
    prompts = [PROMPT[-length:] for length in (1, 31, 32, 33)]

    def answers():
        return [graph.complete(prompt, **EXACT).choices[0].text for prompt in prompts]

    before = transfers(graph, "ok")
    texts = answers()
    assert transfers(graph, "ok") == before + len(prompts)
    graph.process_of("prefill-0").terminate()
    wait_until(lambda: graph.members()["prefill-0"].state not in ("ready", "draining"), "its end")
    assert answers() == texts
    assert graph.metrics("decode-0").value("baton_prompt_tokens_total", source="computed") > 0


def test_a_fatal_error_ends_the_worker_with_a_failure(tmp_path, tiny_model):
    workers = unsplit(ARGS, restart="never")
    with running_graph(tmp_path, tiny_model, workers, env=fake_environment(CURRENT)) as graph:
        with pytest.raises(openai.APIStatusError):
            graph.complete([13] * 13, max_tokens=4)  # the fake's FATAL_PROMPT
        graph.wait_for_output("the engine died: EngineDeadError", seconds=30)
        graph.wait_for_output("status 1", seconds=30)
