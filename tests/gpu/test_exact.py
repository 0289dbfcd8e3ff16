"""The same tokens and logprobs however a request is run, on a GPU."""

import asyncio

import pytest
import torch

from baton.engines.builtin.kernels.matmul import matmul
from baton.engines.builtin.layers import gpu_linear
from tests.support import exactness
from tests.support.engines import BuiltinKit
from tests.support.scoring import Answers
from tests.support.tiny_models import save_tiny_model

# At this width cuBLAS splits some sums.
SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 8192,
    "num_attention_heads": 8,
    "initializer_range": 0.04,
}
REQUESTS = exactness.draw_requests(0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), **SHAPE)


def kit_for(model, **options):
    return BuiltinKit(model, device="cuda", max_batch_size=16, max_num_tokens=512, **options)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_answers_keep_their_bits(model, dtype):
    kit, seeds = kit_for(model, dtype=dtype), range(4 if dtype == "bfloat16" else 2)
    asyncio.run(exactness.assert_same_bits_in_every_way(kit, REQUESTS, seeds))


@pytest.mark.parametrize(
    "options", [{}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}], ids=["bfloat16", "fp8"]
)
def test_so_they_do_with_speculation(model, monkeypatch, options):
    drafts, requests = exactness.count_drafts(monkeypatch), exactness.repeating(REQUESTS)
    kit = kit_for(model, dtype="bfloat16", speculative_tokens=4, **options)
    asyncio.run(exactness.assert_same_bits_in_every_way(kit, requests, range(3)))
    assert min(drafts["accepted"], drafts["rejected"]) > 50


@pytest.mark.parametrize(
    "options", [{}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}], ids=["bfloat16", "fp8"]
)
def test_so_they_do_when_the_last_chunks_have_their_keys_split(model, options):
    """Alone, each prompt ends in a chunk that is too long for that."""
    requests = exactness.draw_requests(1, lengths=(2, 31, 1700, 1900))
    kit = kit_for(model, dtype="bfloat16", **options)
    asyncio.run(exactness.assert_same_bits_in_every_way(kit, requests, range(4)))


def test_under_fast_numerics_they_do_not(model):
    async def check():
        kit = kit_for(model, dtype="bfloat16", numerics="fast")
        cold, _ = await exactness.crowded(kit, REQUESTS, 0)
        assert cold != await exactness.alone(kit, REQUESTS)
        answers = await Answers.generate(kit, REQUESTS)
        assert await answers.split() != answers.logprobs

    asyncio.run(check())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_scoring_an_answer_gives_the_logprobs_with_which_it_was_generated(model, dtype):
    async def check():
        answers = await Answers.generate(kit_for(model, dtype=dtype), REQUESTS)
        for seed in range(2):
            assert await answers.crowded(seed) == [answers.logprobs] * 2
        assert await answers.split() == answers.logprobs
        assert await answers.migrated() == answers.logprobs

    asyncio.run(check())


@pytest.mark.parametrize("biased", [False, True])
def test_a_rows_product_does_not_depend_on_the_other_rows(biased):
    torch.manual_seed(0)
    rows, weight = (torch.randn(size, 14336, device="cuda").bfloat16() for size in (700, 4096))
    linear = gpu_linear.GpuLinear(weight, weight[:, 0].clone() if biased else None, exact=True)
    whole = linear(rows)
    for count in (1, 7, 17, 33, 64, 100, 128, 190, 256, 300):
        assert torch.equal(linear(rows[-count:]), whole[-count:]), count


def test_a_library_that_splits_its_sums_is_found_out(monkeypatch):
    def in_halves(rows, weight, bias):
        halves = zip(rows.float().chunk(2, dim=1), weight.float().chunk(2, dim=1), strict=True)
        return sum(part @ weights.T for part, weights in halves).to(rows.dtype)

    weight = torch.empty(64, 256, device="cuda", dtype=torch.bfloat16)
    monkeypatch.setattr(gpu_linear.functional, "linear", matmul)
    assert gpu_linear._try_cublas(weight, False, [40]) == {40: True}
    monkeypatch.setattr(gpu_linear.functional, "linear", in_halves)
    assert gpu_linear._try_cublas(weight, False, [40]) == {40: False}
