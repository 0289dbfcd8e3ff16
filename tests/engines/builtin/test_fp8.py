"""Models with weights or a KV cache in FP8."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from baton.contract import StartError
from baton.engines.builtin.layers.fp8 import FP8, KEY_HEADROOM
from baton.engines.builtin.layers.triton_backend import TritonBackend
from baton.engines.builtin.models.registry import read_config
from tests.engines.builtin.fp8_checkpoints.write import CHECKPOINTS, FOLDER, PROMPT
from tests.support import reference_backend
from tests.support.engines import (
    BuiltinKit,
    answer,
    outcome,
    request,
    running,
    split_answer,
    watch_batches,
)
from tests.support.folders import copy_model
from tests.support.interpreter import fp8_as_on_a_gpu, quick_interpreter  # noqa: F401
from tests.support.paged import decoder_for, paged_logits, random_prompts, relative_error
from tests.support.tiny_families import save_named_model
from tests.support.tiny_models import VOCAB_SIZE, edit_config, edit_weights, save_tiny_model

PROMPTS = random_prompts([3, 40], VOCAB_SIZE)
STATIC = FOLDER / "compressed-tensors-static"
ATTENTION = "model.layers.0.self_attn"


@torch.inference_mode()
def logits_of(folder, *arguments, **options):
    return torch.cat(paged_logits(decoder_for(folder, *arguments, **options), PROMPTS))


def kv_scales_of(folder):
    (layer,) = decoder_for(folder, kv_cache_dtype="fp8").layers
    return layer.self_attention._attention.kv_scales


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_means_what_it_does_to_the_library_that_wrote_it(name):
    expected = json.loads((FOLDER / name / "expected.json").read_text())
    assert FP8 in {each.dtype for each in load_file(FOLDER / name / "model.safetensors").values()}
    (logits,) = paged_logits(decoder_for(FOLDER / name), [PROMPT])
    assert relative_error(logits[-1], torch.tensor(expected["logits"])) < 1e-5
    if expected["kv_scales"]:
        scales = torch.tensor(expected["kv_scales"]).expand(2, 2)
        headroom = torch.tensor([[KEY_HEADROOM], [1]])
        torch.testing.assert_close(kv_scales_of(FOLDER / name), scales * headroom)


def test_a_model_that_attends_twice_with_the_same_queries(tmp_path):
    folder = save_tiny_model(tmp_path, "diffllama")
    assert 0 < relative_error(logits_of(folder, kv_cache_dtype="fp8"), logits_of(folder)) < 0.2


def test_an_older_modelopt_checkpoint_has_its_scheme_in_a_file_of_its_own(tmp_path):
    folder = copy_model(FOLDER / "modelopt-static", tmp_path / "model")
    edit_config(folder, quantization_config=None)
    assert torch.equal(logits_of(folder), logits_of(FOLDER / "modelopt-static"))


def test_an_older_checkpoint_of_compressed_tensors_has_other_names(tmp_path):
    def rename(tensors):
        for each in "kv":
            scale = tensors.pop(f"{ATTENTION}.{each}_scale")
            tensors[f"{ATTENTION}.{each}_proj.output_scale"] = scale

    edit_weights(folder := copy_model(STATIC, tmp_path / "model"), rename)
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=None, compression_config=scheme)
    assert torch.equal(*(logits_of(each, kv_cache_dtype="fp8") for each in (folder, STATIC)))


def test_a_cache_that_is_not_in_fp8_has_no_use_for_scales(tmp_path):
    folder = copy_model(STATIC, tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors[f"{ATTENTION}.k_scale"].zero_())
    assert torch.equal(logits_of(folder), logits_of(STATIC))


def test_the_flag_leaves_such_a_checkpoint_as_it_is():
    folder = FOLDER / "transformers-blocks"
    assert decoder_for(folder, quantization="fp8").fingerprint == decoder_for(folder).fingerprint


def test_a_projection_may_be_left_unquantized_beside_those_that_it_is_joined_with(tmp_path):
    def expand_keys(tensors):
        name = f"{ATTENTION}.k_proj"
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].float()
        tensors[f"{name}.weight"] *= tensors.pop(f"{name}.weight_scale")
        del tensors[f"{name}.input_scale"]

    edit_weights(folder := copy_model(STATIC, tmp_path / "model"), expand_keys)
    assert torch.equal(logits_of(folder), logits_of(STATIC))


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("q_proj.weight_scale", None, "lack the tensor .*q_proj.weight_scale"),
        ("q_proj.weight_scale", torch.ones(5), "no scale for each tensor, output or block"),
        ("q_proj.weight", torch.ones(32, 32).to(torch.float8_e5m2), "float8_e5m2"),
        ("k_scale", torch.zeros(1), "k_scale must be one positive number"),
        ("v_scale", None, "lack the tensor .*v_scale"),
    ],
)
def test_a_tensor_that_does_not_fit_the_scheme_is_named(tmp_path, name, tensor, words):
    def edit(tensors):
        del tensors[f"{ATTENTION}.{name}"]
        tensors.update({} if tensor is None else {f"{ATTENTION}.{name}": tensor})

    edit_weights(folder := copy_model(STATIC, tmp_path / "model"), edit)
    with pytest.raises(StartError, match=words):
        decoder_for(folder, kv_cache_dtype="fp8")


def compressed(weights=(), **fields):
    group = {"weights": {"type": "float", "strategy": "channel", **dict(weights)}}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}, **fields}


@pytest.mark.parametrize(
    ("scheme", "words"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "fbgemm_fp8"}, "fbgemm_fp8"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 as e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"blocks of \[1, 32\]"),
        ({"quant_method": "modelopt", "quant_algo": "nvfp4"}, "ModelOpt's NVFP4"),
        (compressed({"type": "int", "num_bits": 4}), "compressed-tensors, int4"),
        (compressed({"num_bits": 4}), "compressed-tensors, float4"),
        (compressed({"strategy": "group"}), "scales by group"),
        (compressed(kv_cache_scheme={"type": "int"}), "int8"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        (compressed(transform_config={"config_groups": {}}), "transforms"),
    ],
)
def test_any_other_scheme_is_refused_by_name(tmp_path, scheme, words):
    config = {"model_type": "llama", "quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match=f"its weights are quantized .*{words}"):
        read_config(tmp_path, "it")


@pytest.mark.parametrize("name", ["llama", "qwen2", "phi3", "mixtral", "gpt_oss"])
def test_quantizing_at_the_start_changes_the_logits_a_little(tmp_path, name):
    folder = save_named_model(tmp_path, name)
    plain, quantized = logits_of(folder), logits_of(folder, quantization="fp8")
    errors = (quantized - plain).norm(dim=1) / plain.norm(dim=1)
    assert 0.005 < errors.median() < 0.2
    assert decoder_for(folder, quantization="fp8").fingerprint != decoder_for(folder).fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("name", ["compressed-tensors-experts", "transformers-blocks"])
def test_the_gpus_kernels_run_a_whole_model(name):
    device, options = "cuda" if torch.cuda.is_available() else "cpu", {"kv_cache_dtype": "fp8"}
    actual = logits_of(FOLDER / name, device, backend=TritonBackend(True), **options)
    expected = logits_of(FOLDER / name, backend=reference_backend, **options)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < (0.05 if device == "cuda" else 1e-4)


def test_the_path_through_transformers_takes_the_cache_but_not_the_weights(tmp_path):
    folder = save_named_model(tmp_path, "gpt2")
    assert 0 < relative_error(logits_of(folder, kv_cache_dtype="fp8"), logits_of(folder)) < 0.1
    with pytest.raises(StartError, match="transformers, which takes no weights in fp8"):
        decoder_for(folder, quantization="fp8")


async def test_a_cache_in_fp8_takes_half_the_bytes_and_moves_only_to_its_like(tiny_model):
    kit, asked = BuiltinKit(Path(tiny_model), dtype="bfloat16"), request(PROMPTS[1])
    async with (
        running(kit.spec("decode")) as wide,
        running(kit.spec("decode", kv_cache_dtype="fp8")) as narrow,
        running(kit.spec("decode", kv_cache_dtype="fp8")) as twin,
    ):
        batches = watch_batches(wide), watch_batches(twin)
        crossed = await split_answer(narrow, wide, asked)
        assert outcome(crossed) == outcome(await answer(wide, asked))
        await split_answer(narrow, twin, asked)
    (refused,), (pulled,) = ([t for batch in each for t in batch.transfers] for each in batches)
    layout = twin.info.layout
    assert (refused.outcome, pulled.outcome) == ("recomputed", "ok")
    assert pulled.num_bytes == 2 * 32 * 2 * layout.layers * layout.kv_heads * layout.head_dim
