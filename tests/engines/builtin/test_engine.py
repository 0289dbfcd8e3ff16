"""The engine with a real model: answers must not depend on how they were scheduled."""

import asyncio
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

from baton.contract import Sampling
from baton.contract import engine as contract_engine
from baton.engines.builtin.executor.device import DEFAULT_CPU_POOL_BYTES, pool_size
from baton.engines.builtin.options import BuiltinOptions
from tests.support.engines import BuiltinKit, answer, outcome, request, running, until_idle
from tests.support.paged import random_prompts
from tests.support.tiny_models import VOCAB_SIZE

# Along these answers the two best logits are at least 1e-3 apart, so rounding decides none.
PROMPTS = random_prompts([1, 15, 16, 17, 201, 40, 3, 64], VOCAB_SIZE)
SQUEEZES = {
    "roomy": {},
    "chunked": {"max_num_tokens": 24},
    "preempted": {"num_blocks": 16},
    "uncached": {"num_blocks": 16, "prefix_caching": False},
    "overlapped": {"num_blocks": 16, "max_num_tokens": 24, "overlap": True},
}


async def outcomes(model, requests, **options):
    async with running(BuiltinKit(model).spec(block_size=16, **options)) as engine:
        responses = await asyncio.gather(*(answer(engine, each) for each in requests))
        await until_idle(engine)
        assert sum(engine.load.prompt_tokens.values()) == sum(len(r.prompt) for r in requests)
    return [outcome(each) for each in responses]


@pytest.fixture(scope="module")
def greedy_answers(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    options = {"max_new_tokens": 40, "do_sample": False, "eos_token_id": None}
    generated = [
        model.generate(torch.tensor([each]), **options)[0, len(each) :] for each in PROMPTS
    ]
    return [[(tuple(each.tolist()), "length")] for each in generated]


@pytest.mark.parametrize("squeeze", SQUEEZES)
async def test_greedy_answers_equal_those_of_transformers(tiny_model, greedy_answers, squeeze):
    requests = [request(prompt, 40) for prompt in PROMPTS]
    assert await outcomes(tiny_model, requests, **SQUEEZES[squeeze]) == greedy_answers


async def test_seeded_answers_do_not_depend_on_scheduling(tiny_model):
    requests = [
        request(prompt, 40, Sampling(seed=index, top_p=0.9, n=1 + index % 3), stop=[2])
        for index, prompt in enumerate(PROMPTS)
    ]
    roomy, *others = [await outcomes(tiny_model, requests, **each) for each in SQUEEZES.values()]
    assert others == [roomy] * len(others)


async def test_a_request_may_take_the_whole_pool_and_no_more(tiny_model):
    async with running(BuiltinKit(tiny_model).spec(block_size=16, num_blocks=4)) as engine:
        for prompt, max_tokens, length in (
            ([5] * 64, None, 1),
            ([6] * 10, None, 55),
            ([7], 64, 64),
        ):
            [(token_ids, _)] = outcome(await answer(engine, request(prompt, max_tokens)))
            assert len(token_ids) == length
        refused = await answer(engine, request([5] * 65, None))
    assert "65 tokens" in refused.failure.message
    assert "whole KV cache holds 64 tokens" in refused.failure.message


def test_the_default_cpu_pool_is_modest():
    options, cpu = BuiltinOptions("any"), torch.device("cpu")
    assert pool_size(options, cpu, 2**20, max_useful=10**6) == DEFAULT_CPU_POOL_BYTES // 2**20
    assert pool_size(options, cpu, 2**20, max_useful=10) == 10


async def test_a_closed_client_leaves_no_thread_that_could_free_tensors_as_python_exits(
    tiny_model, monkeypatch
):
    send, ended = contract_engine._send_heartbeats, []

    def linger(*arguments):
        send(*arguments)
        time.sleep(0.1)
        ended.append(True)

    monkeypatch.setattr(contract_engine, "_send_heartbeats", linger)
    async with running(BuiltinKit(tiny_model).spec()):
        pass
    assert ended
