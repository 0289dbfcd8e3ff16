"""A model on several ranks, each a process, with gloo between them."""

import functools

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from baton.contract import StartError
from baton.engines.builtin.layers.fp8 import FP8
from baton.engines.builtin.models.checkpoint import Checkpoint
from baton.engines.builtin.models.loader import load_model, model_config
from baton.engines.builtin.options import BuiltinOptions
from baton.engines.builtin.ranks.collectives import MAX_GATHERED_BYTES
from baton.engines.builtin.ranks.group import RankGroup
from tests.engines.builtin.fp8_checkpoints.write import CHECKPOINTS, FOLDER
from tests.support.paged import decoder_for, paged_logits, random_prompts, relative_error
from tests.support.ranks import WIDE_SHAPE, rank_processes, sharded_logits, sums_of_rows
from tests.support.tiny_families import NATIVE, save_named_model, with_mxfp4_experts
from tests.support.tiny_models import VOCAB_SIZE, edit_config, edit_weights

pytestmark = pytest.mark.slow

PROMPTS = random_prompts([1, 17, 60], VOCAB_SIZE)
MIXTURES = ["gpt_oss", "granitemoe", "mixtral", "qwen3_moe"]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with rank_processes(tmp_path_factory.mktemp("ranks"), 2) as run:
        yield run


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with rank_processes(tmp_path_factory.mktemp("ranks"), 4) as run:
        yield run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def save(name):
        shape = WIDE_SHAPE | ({"num_key_value_heads": 8} if name == "llama-biases" else {})
        return save_named_model(tmp_path_factory.mktemp(name), name, **shape)

    return save


@torch.inference_mode()
def alone(folder, prompts=PROMPTS, **options):
    decoder = decoder_for(folder, **options)
    return torch.cat(paged_logits(decoder, prompts)), decoder.fingerprint


def together(run, folder, prompts=PROMPTS, **options):
    (logits, fingerprint), *others = run(sharded_logits, folder, prompts, **options)
    assert all(np.array_equal(theirs, logits) and same == fingerprint for theirs, same in others)
    return torch.from_numpy(logits), fingerprint


@pytest.mark.parametrize("name", NATIVE)
def test_logits_equal_those_of_transformers(two, four, model, name):
    reference = AutoModelForCausalLM.from_pretrained(model(name), attn_implementation="eager")
    with torch.no_grad():
        expected = torch.cat([reference(torch.tensor([prompt])).logits[0] for prompt in PROMPTS])
    for run in (two, four):
        logits, fingerprint = together(run, model(name))
        assert relative_error(logits, expected) < 1e-5
        assert fingerprint == decoder_for(model(name)).fingerprint


@pytest.mark.parametrize("groups", [2, 4])
@pytest.mark.parametrize("name", MIXTURES)
def test_so_they_do_with_whole_experts_on_a_rank(four, model, name, groups):
    """Six experts do not divide evenly among four ranks."""
    expected, same = alone(model(name))
    logits, fingerprint = together(four, model(name), expert_parallel_size=groups)
    assert relative_error(logits, expected) < 1e-5 and fingerprint == same


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_an_fp8_checkpoints_scales_follow_its_weights(two, name):
    prompts = random_prompts([20], model_config(BuiltinOptions(str(FOLDER / name))).vocab_size)
    for cache, tolerance in (("auto", 1e-5), ("fp8", 1e-2)):
        expected, same = alone(FOLDER / name, prompts, kv_cache_dtype=cache)
        logits, fingerprint = together(two, FOLDER / name, prompts, kv_cache_dtype=cache)
        assert relative_error(logits, expected) < tolerance and fingerprint == same


@pytest.mark.parametrize("groups", [1, 2])
def test_so_do_those_of_blocks_wherever_a_rank_begins(four, tmp_path, caplog, groups):
    """Four ranks get 1, 1, 1 and 2 of an expert's blocks, and half a block of attention each."""
    sizes = {"moe_intermediate_size": 640, "num_hidden_layers": 1}
    folder = save_named_model(tmp_path, "qwen3_moe", **WIDE_SHAPE, **sizes)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            grid = [-(-size // 128) for size in tensors[name].shape]
            tensors |= {name: tensors[name].to(FP8), f"{name}_scale_inv": torch.rand(grid) + 0.2}

    edit_weights(folder, quantize)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128] * 2})
    expected, same = alone(folder)
    logits, fingerprint = together(four, folder, expert_parallel_size=groups)
    assert relative_error(logits, expected) < 1e-5 and fingerprint == same
    sizes = {"tensor_parallel_size": 2, "expert_parallel_size": groups}
    load_model(BuiltinOptions(folder, device="cpu", **sizes), ranks=RankGroup(0, 2))
    assert ("--expert-parallel-size 2 keeps each expert whole" in caplog.text) == (groups == 1)


@pytest.mark.parametrize("groups", [1, 2])
def test_experts_in_mxfp4(four, tmp_path, groups):
    with_mxfp4_experts(folder := save_named_model(tmp_path, "gpt_oss", **WIDE_SHAPE))
    logits, _ = together(four, folder, expert_parallel_size=groups)
    assert relative_error(logits, alone(folder)[0]) < 1e-5


def test_each_rank_quantizes_its_own_share(four, model):
    plain, _ = alone(model("llama"))
    expected, same = alone(model("llama"), quantization="fp8")
    logits, fingerprint = together(four, model("llama"), quantization="fp8")
    assert 0.5 < relative_error(logits, plain) / relative_error(expected, plain) < 1.5
    assert fingerprint == same


def test_random_weights_are_the_same_at_any_size(four, model):
    options = {"load_format": "dummy"}
    expected, _ = alone(model("qwen3_moe"), **options)
    logits, _ = together(four, model("qwen3_moe"), expert_parallel_size=2, **options)
    assert relative_error(logits, expected) < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "groups"), [("olmo2", 1), ("gpt_oss", 2)])
def test_a_tokens_bits_do_not_follow_its_step(four, model, name, groups, dtype):
    options = {"dtype": dtype, "expert_parallel_size": groups}
    whole, _ = together(four, model(name), chunk_sizes=(99,), **options)
    assert torch.equal(together(four, model(name), **options)[0], whole)


def test_ranks_are_added_in_order_whatever_the_size(four):
    counts = [1, 3, MAX_GATHERED_BYTES // (4 * 4096) + 1]
    results = four(sums_of_rows, counts)
    parts = [rows for _, rows in results]
    expected = functools.reduce(np.add, parts)
    assert not np.array_equal(expected[0], functools.reduce(np.add, parts[::-1])[0])
    for sums, _ in results:
        assert all(np.array_equal(total, expected[: len(total)]) for total in sums)


@pytest.mark.parametrize(("name", "groups"), [("llama-biases", 1), ("mixtral", 2), ("gpt_oss", 1)])
def test_a_rank_copies_only_its_share(monkeypatch, model, name, groups):
    copied, copy = [], Checkpoint._copy
    monkeypatch.setattr(Checkpoint, "_copy", lambda *a: copied.append(copy(*a)) or copied[-1])

    def numbers_copied(ranks, **options):
        copied.clear()
        load_model(BuiltinOptions(model(name), device="cpu", **options), ranks=ranks)
        return sum(tensor.numel() for tensor in copied)

    share = numbers_copied(RankGroup(1, 2), tensor_parallel_size=2, expert_parallel_size=groups)
    assert 0.49 < share / numbers_copied(RankGroup()) < 0.51


@pytest.mark.parametrize(
    ("name", "sizes", "words"),
    [
        ("llama", (3, 1), "is 3, which does not fit its 8 attention heads.* are 1, 2, 4, 8$"),
        ("llama", (16, 1), "the sizes that do are 1, 2, 4, 8$"),
        ("llama", (2, 2), "it has no experts.* are 1$"),
        ("mixtral", (4, 3), "--expert-parallel-size is 3.* are 1, 2, 4$"),
        ("mixtral", (8, 8), "it has 6 experts.* are 1, 2, 4$"),
        ("gemma", (2, 1), "its code in transformers, where the only size is 1"),
    ],
)
def test_a_size_that_does_not_fit_is_refused_with_those_that_do(model, name, sizes, words):
    options = dict(zip(("tensor_parallel_size", "expert_parallel_size"), sizes, strict=True))
    with pytest.raises(StartError, match=words):
        model_config(BuiltinOptions(model(name), **options))
