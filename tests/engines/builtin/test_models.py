"""Each family against `transformers`, and the models that are refused."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from baton.contract import InProcessClient, StartError
from baton.engines.builtin.executor.kv_cache import KVCache, KVCacheSpec
from baton.engines.builtin.layers.attention import Attention
from baton.engines.builtin.layers.cpu_backend import CpuBackend
from baton.engines.builtin.layers.rotary import RopeParameters
from baton.engines.builtin.models.registry import FAMILIES
from tests.support.engines import BuiltinKit
from tests.support.paged import (
    batch_of,
    decoder_for,
    paged_logits,
    random_prompts,
    relative_error,
    scheduled,
)
from tests.support.tiny_models import VOCAB_SIZE, save_tiny_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "llama": ("llama", {}),
    "llama-tied-sharded": ("llama", {"tie_word_embeddings": True, "shard_size": "100KB"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama-3-rope": ("llama", {"rope_scaling": LLAMA3_ROPE, "rope_theta": 5000.0}),
    "llama-linear-rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 2048, "head_dim": 32}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


def error_against_transformers(folder, dtype="float32"):
    prompts = random_prompts([1, 15, 16, 17, 150], VOCAB_SIZE)
    reference = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        expected = [reference(torch.tensor([prompt])).logits[0] for prompt in prompts]
    actual = paged_logits(decoder_for(folder, dtype=dtype), prompts)
    return relative_error(torch.cat(actual), torch.cat(expected))


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def edit_weights(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_those_of_transformers(tmp_path, name):
    family, overrides = copy.deepcopy(MODELS[name])  # transformers changes what it is given
    assert error_against_transformers(save_tiny_model(tmp_path, family, **overrides)) < 1e-5
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == ("sharded" in name)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_familys_defaults_are_those_of_transformers(model_type):
    ours = FAMILIES[model_type].config_class(model_type=model_type)
    theirs = AutoConfig.for_model(model_type).to_dict()
    theirs |= theirs.get("rope_parameters") or {}
    # transformers fills these in from other fields.
    derived = {"num_key_value_heads": ours.num_kv_heads, "head_dim": ours.head_size}
    derived |= {"sliding_window": ours.active_sliding_window}
    fields = msgspec.structs.asdict(ours) | derived
    names = fields.keys() & theirs.keys() - {"rope_parameters", "rope_scaling", "layer_types"}
    assert len(names) > 10
    assert {name: fields[name] for name in names if theirs[name] is not None} == {
        name: theirs[name] for name in names if theirs[name] is not None
    }


@pytest.mark.slow
def test_an_engine_for_text_starts_without_importing_transformers(tiny_model):
    program = (
        "import sys; from baton.engines.builtin.factory import create; "
        "create({'model': sys.argv[1], 'device': 'cpu'}, print); "
        "sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program, tiny_model]).returncode == 0


@torch.no_grad()
def test_a_model_of_transformers_can_call_the_attention_layer(tiny_model):
    def attend(module, q, k, v, attention_mask, scaling, **_):
        layer = Attention(module.layer_idx, q.shape[1], k.shape[1], q.shape[3], scaling)
        by_token = (tensor[0].transpose(0, 1).flatten(1) for tensor in (q, k, v))
        return layer(*by_token, context)[None], None

    AttentionInterface.register("paged_for_test", attend)
    model = AutoModelForCausalLM.from_pretrained(tiny_model, attn_implementation="paged_for_test")
    (prompt,) = random_prompts([21], VOCAB_SIZE)
    cache, logits = KVCache(KVCacheSpec(2, 2, 16, 8, torch.float32), 3, model.device), []
    for start, end in ((0, 13), (13, 20), (20, 21)):
        batch = batch_of([scheduled(prompt[start:end], start, [2, 0, 1], 8)], 8, model.device)
        context = CpuBackend(exact=True).attention_context(cache, batch)
        inputs = {"input_ids": batch.token_ids[None], "position_ids": batch.positions[None]}
        logits.append(model(**inputs, use_cache=False).logits[0])
    expected = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([prompt])).logits[0]
    assert relative_error(torch.cat(logits), expected) < 1e-5


def test_older_rope_keys(folder):
    edit_config(folder, rope_parameters=None, rope_scaling=LLAMA3_ROPE, rope_theta=5000)
    assert decoder_for(folder).config.rope == RopeParameters(**LLAMA3_ROPE, rope_theta=5000)
    assert error_against_transformers(folder) < 1e-5


def test_bfloat16_on_the_cpu(tiny_model):
    assert 1e-4 < error_against_transformers(tiny_model, "bfloat16") < 5e-2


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
    assert set(fields["rope"]) == {"rope_type", "rope_theta", "partial_rotary_factor"}


MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "is GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is LlamaForSequenceClass"),
        ({"model_type": None, "architectures": None}, "its architecture is None"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantized \(awq\)"),
        (MISTRAL | {"sliding_window": 512}, "window of 512 tokens.*--max-seq-len 512"),
        (
            QWEN2 | {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1},
            "window of 64 tokens",
        ),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "RoPE scaling is yarn"),
        ({"rope_parameters": {"rope_type": "linear"}}, "not valid: linear RoPE needs `factor`"),
        ({"hidden_act": "gelu"}, "activation is gelu"),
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


def test_a_sliding_window_that_covers_the_context_is_exact(folder):
    edit_config(folder, **MISTRAL, sliding_window=512)
    assert decoder_for(folder, max_seq_len=512).config.max_model_len == 512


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
