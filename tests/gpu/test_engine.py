"""The whole engine on a GPU, with kernels, graphs and overlap, against the plain CPU path."""

import asyncio
import contextlib

import pytest
import torch

from baton.contract import ChildProcessClient, Guide, Sampling
from tests.support.engines import (
    GREEDY,
    BuiltinKit,
    answer,
    outcome,
    request,
    running,
    split_answer,
    until,
    until_idle,
)
from tests.support.paged import decoder_for, paged_logits, random_prompts, relative_error
from tests.support.scoring import scored, scores
from tests.support.tiny_models import EOS_TOKEN_ID, VOCAB_SIZE, save_tiny_model

SETTINGS = [
    GREEDY,
    Sampling(seed=1),
    Sampling(temperature=0.7, top_p=0.8, top_k=40, seed=2, n=3, logprobs=2),
    Sampling(min_p=0.1, seed=3),
]
STEERED_SETTINGS = [
    Sampling(temperature=0, repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=0.2),
    Sampling(seed=4, allowed_token_ids=(5, 6, 7), banned_sequences=((5, 5),)),
    Sampling(seed=5, guide=Guide("regex", "[a-f]{5,30}")),
    Sampling(seed=6, top_p=0.9, logit_bias=((5, 4.0), (6, -100.0))),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def mixed_requests(settings):
    prompts = random_prompts([1, 31, 32, 33, 700, 64, 5, 130] * 2, VOCAB_SIZE)
    return [
        request(
            prompt, 20 + index, settings[index % len(settings)], stop=[EOS_TOKEN_ID], min_tokens=3
        )
        for index, prompt in enumerate(prompts)
    ]


async def outcomes(answer_one, requests):
    return [outcome(each) for each in await asyncio.gather(*map(answer_one, requests))]


async def on_the_cpu(model, requests):
    async with running(BuiltinKit(model).spec()) as engine:
        return await outcomes(lambda asked: answer(engine, asked), requests)


@contextlib.contextmanager
def synchronizing_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "settings", [SETTINGS, SETTINGS + STEERED_SETTINGS], ids=["plain", "steered"]
)
def test_answers_equal_the_cpus_with_no_synchronization(model, settings):
    async def check():
        requests = mixed_requests(settings)
        # The pool is small enough for preemption, and the budget for chunking.
        spec = BuiltinKit(model, device="cuda").spec(
            num_blocks=32, max_num_tokens=256, max_batch_size=12
        )
        async with running(spec) as engine:
            with synchronizing_is_an_error():
                actual = await outcomes(lambda asked: answer(engine, asked), requests)
            await until_idle(engine)
        assert actual == await on_the_cpu(model, requests)

    asyncio.run(check())


def test_kv_cache_moves_between_two_processes(model):
    async def check():
        kit, requests = (
            BuiltinKit(model, device="cuda", max_batch_size=16),
            mixed_requests(SETTINGS),
        )
        async with (
            running(kit.spec("prefill"), ChildProcessClient) as prefill,
            running(kit.spec("decode"), ChildProcessClient) as decode,
        ):
            actual = await outcomes(lambda asked: split_answer(prefill, decode, asked), requests)
            await until_idle(prefill, decode)
            moved = sum(len(each.prompt) for each in requests)
            assert decode.load.prompt_tokens == {"computed": 0, "cached": 0, "transferred": moved}
        assert actual == await on_the_cpu(model, requests)

    asyncio.run(check())


def test_nothing_compiles_after_the_start(model, monkeypatch):
    import triton

    async def check():
        compiled = []
        spec = BuiltinKit(model, device="cuda", dtype="bfloat16").spec(max_batch_size=12)
        async with running(spec) as engine:
            hook = lambda **details: compiled.append(details["repr"])  # noqa: E731
            monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
            for settings in (SETTINGS, STEERED_SETTINGS):
                await outcomes(lambda asked: answer(engine, asked), mixed_requests(settings))
        assert compiled == []

    asyncio.run(check())


def test_scoring_prompts_neither_compiles_nor_synchronizes(model, monkeypatch):
    import triton

    async def check():
        compiled = []
        prompts = random_prompts([2, 17, 34, 129, 130, 700], VOCAB_SIZE)
        spec = BuiltinKit(model, device="cuda", dtype="bfloat16").spec(max_batch_size=12)
        async with running(spec) as engine:
            hook = lambda **details: compiled.append(details["repr"])  # noqa: E731
            monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
            with synchronizing_is_an_error():
                for prompt, alternatives in zip(prompts, [0, 1, 20] * 2, strict=True):
                    response = await answer(engine, scored(prompt, alternatives))
                    assert len(scores(response)) == len(prompt) - 1
        assert compiled == []

    asyncio.run(check())


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 3e-2), ("float16", 4e-3)])
def test_logits_in_16_bits(tmp_path, dtype, tolerance):
    shape = {"hidden_size": 1024, "num_attention_heads": 8, "initializer_range": 0.03}
    folder = save_tiny_model(tmp_path, **shape)
    prompts = random_prompts([1, 33, 300, 1500], VOCAB_SIZE)
    chunks = {"block_size": 32, "chunk_sizes": (1, 1, 50, 400)}
    actual = paged_logits(decoder_for(folder, "cuda", dtype), prompts, **chunks)
    expected = paged_logits(decoder_for(folder), prompts, **chunks, seed=1)
    error = relative_error(torch.cat(actual), torch.cat(expected))
    print(f"relative error of the logits in {dtype}: {error:.1e}")
    assert error < tolerance


def test_a_dead_prefill_workers_pool_is_given_back(model):
    async def check():
        kit, asked = BuiltinKit(model, device="cuda", max_batch_size=2), request([5] * 100)
        async with running(kit.spec("decode"), ChildProcessClient) as decode:
            free, _ = torch.cuda.mem_get_info()
            large = kit.spec("prefill", num_blocks=2**18)  # 4 GiB
            async with running(large, ChildProcessClient) as prefill:
                await split_answer(prefill, decode, asked)
                assert decode.load.prompt_tokens["transferred"] == 100
            await until(lambda: torch.cuda.mem_get_info()[0] > free - 2**30)

    asyncio.run(check())
