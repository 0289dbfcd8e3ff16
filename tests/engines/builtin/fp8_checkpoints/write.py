"""Writes the checkpoints in this folder, each by the library whose format it has.

    pip install llmcompressor nvidia-modelopt accelerate
    python -m tests.engines.builtin.fp8_checkpoints.write

Those libraries pin their own `transformers`, so use an environment of its own. Beside each
checkpoint goes `expected.json`: the logits that follow `PROMPT`, from the library's own expansion
of the weights, and its scales for the first layer's keys and values.
"""

import copy
import json
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny_models import save_tiny_model

FOLDER = Path(__file__).parent
PROMPT = list(range(10, 250, 20))
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
# ModelOpt's export gives q, k and v one scale if each has only one, after `modelopt` has read them.
WIDE_HEADS = BLOCKS | {"head_dim": 128}
EXPERTS = SMALL | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FP8 = {"num_bits": 8, "type": "float", "dynamic": False, "symmetric": True}


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def compressed_tensors(source, target, scheme, kv_strategy=None):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import CompressedTensorsConfig

    recipe = QuantizationModifier(
        targets="Linear",
        scheme=scheme,
        ignore=["lm_head", "re:.*mlp.gate$"],
        kv_cache_scheme=kv_strategy and FP8 | {"strategy": kv_strategy},
    )
    batch = {"input_ids": torch.tensor(PROMPT), "attention_mask": torch.ones(len(PROMPT)).long()}
    data = torch.utils.data.DataLoader([batch]) if kv_strategy else None
    model = load(source)
    oneshot(model=model, recipe=recipe, dataset=data)
    attention = model.model.layers[0].self_attn
    scales = [attention.k_scale, attention.v_scale] if kv_strategy else []
    model.save_pretrained(target, save_compressed=True)
    expanded = load(target, quantization_config=CompressedTensorsConfig(dequantize=True))
    return expanded.state_dict(), scales


def modelopt(source, target, name, with_cache=False):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(quantization, name))
    if with_cache:
        config["quant_cfg"] += quantization.FP8_KV_CFG["quant_cfg"]
    model = quantization.quantize(load(source), config, lambda each: each(torch.tensor([PROMPT])))
    weights = model.state_dict() | {
        f"{prefix}.weight": module.weight_quantizer(module.weight).detach().clone()
        for prefix, module in model.named_modules()
        if hasattr(module, "weight_quantizer")
    }
    attention = model.model.layers[0].self_attn
    quantizers = [attention.k_bmm_quantizer, attention.v_bmm_quantizer] if with_cache else []
    scales = [each.amax / 448 for each in quantizers]
    export_hf_checkpoint(model, export_dir=target)
    return weights, scales


def transformers_blocks(source, target):
    """It quantizes only on a GPU, so its operation is called by hand. A CPU loads the result."""
    from types import SimpleNamespace

    from safetensors.torch import load_file, save_file
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config, tensors = AutoConfig.from_pretrained(source), load_file(source / "model.safetensors")
    config.quantization_config = FineGrainedFP8Config()
    operation = Fp8Quantize(SimpleNamespace(quantization_config=config.quantization_config))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= operation.convert({name: [tensors[name]]})
    config.save_pretrained(target)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return load(target).state_dict(), []


CHECKPOINTS = {
    "compressed-tensors-static": ("llama", SMALL, compressed_tensors, "FP8", "tensor"),
    "compressed-tensors-dynamic": ("qwen2", SMALL, compressed_tensors, "FP8_DYNAMIC", "attn_head"),
    "compressed-tensors-experts": ("qwen3_moe", EXPERTS, compressed_tensors, "FP8_DYNAMIC"),
    "compressed-tensors-blocks": ("llama", BLOCKS, compressed_tensors, "FP8_BLOCK"),
    "modelopt-static": ("llama", SMALL, modelopt, "FP8_DEFAULT_CFG", True),
    "modelopt-dynamic": ("llama", SMALL, modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-blocks": ("llama", WIDE_HEADS, modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "transformers-blocks": ("qwen3", BLOCKS | {"head_dim": 64}, transformers_blocks),
}


def write(name, family, shape, quantize, *arguments):
    target = FOLDER / name
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as source:
        save_tiny_model(source, family, **shape, num_hidden_layers=1, tie_word_embeddings=True)
        weights, scales = quantize(Path(source), target, *arguments)
        plain = load(source)
    assert not plain.load_state_dict(weights, strict=False).missing_keys
    logits = plain(torch.tensor([PROMPT])).logits[0, -1]
    expected = {
        "logits": logits.tolist(),
        "kv_scales": [each.flatten().tolist() for each in scales],
    }
    (target / "expected.json").write_text(json.dumps(expected))
    for pattern in ("generation_config.json", "recipe.yaml", "tokenizer*"):
        for path in target.glob(pattern):
            path.unlink()


if __name__ == "__main__":
    for name, recipe in CHECKPOINTS.items():
        write(name, *recipe)
