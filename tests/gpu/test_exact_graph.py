"""The same logprobs through HTTP, in bf16: alone, batched, warm, split and across a kill."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.bench.shapes import write_shape
from tests.chaos.faults import engine_of
from tests.chaos.run import WORDS
from tests.support.graphs import SMOL, group, running_graph, unsplit
from tests.support.processes import wait_until
from tests.support.replies import ask
from tests.support.roles import give

ANSWERS, LENGTH = 32, 128
ARGS = {"device": None, "dtype": "bfloat16", "num-kv-blocks": 1024, "engine-freeze-seconds": 60}


@pytest.fixture(params=["smollm2-135m", "llama-3.1-8b"])
def model_and_args(request, tmp_path):
    if request.param == "smollm2-135m":
        return SMOL, ARGS
    if torch.cuda.get_device_properties(0).total_memory < 70 * 2**30:
        pytest.skip("needs a GPU with 80 GB")
    (tmp_path / "model").mkdir()
    write_shape(request.param, tmp_path / "model")
    return tmp_path / "model", ARGS | {"load-format": "dummy"}


def answers(graph, cache_salt, at_once=ANSWERS):
    pick = random.Random(0)
    prompts = [" ".join(pick.choices(WORDS, k=pick.randint(40, 160))) for _ in range(ANSWERS)]
    fields = {"max_tokens": LENGTH, "ignore_eos": True, "logprobs": 1, "cache_salt": cache_salt}
    with ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(lambda prompt: ask(graph, prompt=prompt, **fields), prompts))


def answers_across_a_kill(graph):
    """The only decode worker is frozen in the middle of every answer, replaced, and killed."""
    worker = graph.process_of("decode-0")
    engine = engine_of(worker)

    def metric(name, **labels):
        return graph.metrics("decode-0").value(name, **labels)

    def in_flight():
        return metric("dynamo_component_inflight_requests", dynamo_endpoint="generate")

    with ThreadPoolExecutor(1) as thread:
        engine.suspend()  # so that all answers begin together
        replies = thread.submit(answers, graph, "killed")
        wait_until(lambda: in_flight() == ANSWERS, "every request to reach decode")
        enough = metric("baton_generated_tokens_total") + ANSWERS * 10
        engine.resume()
        while metric("baton_generated_tokens_total") < enough and not replies.done():
            pass
        engine.suspend()
        give(graph, "prefill-1", "decode")
        assert in_flight() == ANSWERS
        worker.kill()
        engine.kill()
        return replies.result()


@pytest.mark.timeout(600)
def test_every_answer_keeps_its_logprobs(tmp_path, model_and_args):
    model, args = model_and_args
    for name in ("unsplit", "split"):
        (tmp_path / name).mkdir()
    with running_graph(tmp_path / "unsplit", model, unsplit(args)) as graph:
        alone = answers(graph, "alone", at_once=1)
        ways = {"batched": answers(graph, "batched"), "warm": answers(graph, "batched")}
    workers = {
        "prefill": group("prefill", args, replicas=2),
        "decode": group("decode", args, restart="never"),
    }
    with running_graph(tmp_path / "split", model, workers) as graph:
        ways["split"] = answers(graph, "split")
        assert graph.metrics("decode-0").value("baton_kv_transfers_total", outcome="ok") == ANSWERS
        ways["killed"] = answers_across_a_kill(graph)

    assert all(len(reply.choices[0].logprobs) == LENGTH for reply in alone)
    assert len({tuple(reply.logprobs) for reply in alone}) == ANSWERS
    assert all(reply.cached_tokens for reply in ways["warm"])
    same = {way: sum(a == b for a, b in zip(ways[way], alone, strict=True)) for way in ways}
    print(same)
    assert same == dict.fromkeys(ways, ANSWERS)
