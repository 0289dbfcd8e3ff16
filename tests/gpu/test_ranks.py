"""What one GPU can show of several ranks: two that share it, and NCCL in a group of one."""

import asyncio

import numpy as np
import pytest
import torch

from baton.contract import ChildProcessClient, Sampling
from tests.support.engines import (
    BuiltinKit,
    answer,
    outcome,
    request,
    running,
    split_answer,
    transfer_outcomes,
    until_idle,
    watch_batches,
)
from tests.support.paged import decoder_for, paged_logits, random_prompts, relative_error
from tests.support.ranks import WIDE_SHAPE, rank_processes, replayed_collectives, sharded_logits
from tests.support.tiny_families import save_named_model
from tests.support.tiny_models import VOCAB_SIZE

PROMPTS = random_prompts([1, 17, 300], VOCAB_SIZE)
IN_FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with rank_processes(tmp_path_factory.mktemp("ranks"), 2, "cuda", shares_device=True) as run:
        yield run


@pytest.mark.parametrize(("name", "groups"), [("olmo2", 1), ("gpt_oss", 1), ("qwen3_moe", 2)])
def test_two_ranks_give_the_cpus_logits_and_keep_their_bits(two, tmp_path, name, groups):
    folder = save_named_model(tmp_path, name, **WIDE_SHAPE)
    with torch.inference_mode():
        expected = torch.cat(paged_logits(decoder_for(folder), PROMPTS))

    def logits(**options):
        options |= {"device": "cuda", "expert_parallel_size": groups}
        return two(sharded_logits, folder, PROMPTS, **options)[0][0]

    assert relative_error(torch.from_numpy(logits()), expected) < 1e-4
    for options in ({"dtype": "bfloat16"}, {"dtype": "bfloat16"} | IN_FP8):
        assert np.array_equal(logits(**options), logits(chunk_sizes=(999,), **options))


async def test_kv_cache_moves_between_pools_of_one_rank_and_of_two(tmp_path):
    folder = save_named_model(tmp_path, "llama", **WIDE_SHAPE)
    kit = BuiltinKit(folder, device="cuda", max_batch_size=4, max_num_tokens=128)
    sharded = kit.spec("decode", tensor_parallel_size=2, ranks_share_device=True)
    async with (
        running(kit.spec("decode"), ChildProcessClient) as one,
        running(sharded, ChildProcessClient) as both,
        running(BuiltinKit(folder).spec()) as on_cpu,
    ):
        assert both.info.numerics.exact
        for seed, (prefill, decode) in enumerate([(one, both), (both, one)]):
            batches, prompts = watch_batches(decode), random_prompts([40, 300], VOCAB_SIZE, seed)
            asked = [request(each, 16, Sampling(temperature=0)) for each in prompts]
            responses = await asyncio.gather(*(split_answer(prefill, decode, r) for r in asked))
            for each, response in zip(asked, responses, strict=True):
                assert outcome(response) == outcome(await answer(on_cpu, each))
            await until_idle(prefill, decode)
            assert transfer_outcomes(batches) == ["ok", "ok"]


def test_each_nccl_call_replays_from_a_cuda_graph(tmp_path):
    with rank_processes(tmp_path, 1, "cuda") as run:
        ((backend, results),) = run(replayed_collectives)
    assert backend == "nccl"
    assert results == [[value] * 5 for value in (1, 2, 3)]
