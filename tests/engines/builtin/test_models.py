"""What all models share: the fingerprint, and the configs and folders that are refused."""

import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch

from baton.contract import InProcessClient, StartError
from baton.engines.builtin.layers.rotary import RopeParameters
from tests.support.engines import BuiltinKit
from tests.support.paged import (
    decoder_for,
)
from tests.support.tiny_families import LLAMA3_ROPE, error_against_transformers
from tests.support.tiny_models import edit_config, edit_weights


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


@pytest.mark.slow
def test_an_engine_for_text_starts_without_importing_transformers(tiny_model):
    program = (
        "import sys; from baton.engines.builtin.factory import create; "
        "create({'model': sys.argv[1], 'device': 'cpu'}, print); "
        "sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program, tiny_model]).returncode == 0


def test_older_rope_keys(folder):
    edit_config(folder, rope_parameters=None, rope_scaling=LLAMA3_ROPE, rope_theta=5000)
    assert decoder_for(folder).config.ropes[0] == RopeParameters(**LLAMA3_ROPE, rope_theta=5000)
    assert error_against_transformers(folder) < 1e-5


def test_bfloat16_on_the_cpu(tiny_model):
    assert 1e-4 < error_against_transformers(tiny_model, dtype="bfloat16") < 5e-2


def test_the_fingerprint_follows_the_weights_and_not_the_folder(tiny_model, folder):
    def fingerprint(path, **options):
        return decoder_for(path, **options).fingerprint

    original = fingerprint(tiny_model)
    assert fingerprint(folder, max_seq_len=100) == original
    assert fingerprint(folder, load_format="dummy") == fingerprint(tiny_model, load_format="dummy")
    assert fingerprint(folder, load_format="dummy") != original
    edit_config(folder, transformers_version="9.9", a_new_field=1, attention_dropout=0.5)
    assert fingerprint(folder) == original
    edit_weights(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(1.01))
    assert fingerprint(folder) != original


@pytest.mark.parametrize("change", [{"rms_norm_eps": 0.01}, {"rope_scaling": LLAMA3_ROPE}], ids=str)
def test_the_fingerprint_follows_what_changes_the_kv_cache(tiny_model, folder, change):
    edit_config(folder, **change)
    assert decoder_for(folder).fingerprint != decoder_for(tiny_model).fingerprint


def test_the_fingerprint_leaves_out_rope_parameters_that_the_model_does_not_use(tiny_model):
    fields = msgspec.to_builtins(decoder_for(tiny_model).config.fingerprint_fields())
    assert set(fields["ropes"][0]) == {"rope_type", "rope_theta", "partial_rotary_factor"}


MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "new", "architectures": ["NewLM"]}, "is NewLM .* does not know"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is LlamaForSequenceClass"),
        ({"model_type": None, "architectures": None}, "its architecture is None"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantized \(awq\)"),
        (MISTRAL | {"layer_types": ["full_attention"]}, "`layer_types` needs an entry for 2"),
        ({"num_key_value_heads": 4}, "`num_key_value_heads` must divide"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, r"quantized \(mxfp4\)"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 9.0}}, "spiral"),
        ({"rope_parameters": {"rope_type": "linear"}}, "not valid: linear RoPE needs `factor`"),
        ({"hidden_act": "unheard_of"}, "unheard_of"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"intermediate_size": 128}, r"gate_proj.weight .* \(160, 96\).* \(128, 96\)"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not account for, such as model.layers.1"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_model_that_cannot_run_exactly_is_refused(folder, changes, words):
    edit_config(folder, **changes)
    with pytest.raises(StartError, match=words) as refusal:
        decoder_for(folder)
    assert str(folder) in str(refusal.value)


def test_integer_weights_are_refused(folder):
    name = "model.layers.0.mlp.up_proj.weight"
    edit_weights(folder, lambda tensors: tensors.update({name: tensors[name].to(torch.int8)}))
    with pytest.raises(StartError, match=r"quantized .* is torch\.int8"):
        decoder_for(folder)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.safetensors", None, "neither model.safetensors nor"),
        ("model.safetensors", b"cut short", "cannot read the weights"),
        ("config.json", None, "cannot read .*config.json"),
        ("config.json", b"{", "not valid JSON"),
    ],
)
def test_a_broken_folder_is_refused(folder, name, content, words):
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    with pytest.raises(StartError, match=words):
        decoder_for(folder)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_blocks": 10**10}, "KV cache does not fit on cpu"),
        ({"max_seq_len": 4096}, "--max-seq-len is 4096, but its context is 2048"),
        ({"device": "cuda:99"}, "--device is cuda:99, but PyTorch"),
        ({"device": "tpu"}, "--device is 'tpu'"),
        ({"block_sise": 8}, "unknown field `block_sise`"),
    ],
)
async def test_options_that_cannot_work_are_refused(tiny_model, options, words):
    with pytest.raises(StartError, match=words):
        await InProcessClient.start(BuiltinKit(tiny_model).spec(**options))
