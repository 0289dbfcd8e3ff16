"""A tiny model of each native family, and of some that run through `transformers`."""

import copy

import torch
from transformers import AutoModelForCausalLM

from tests.support.paged import decoder_for, paged_logits, random_prompts, relative_error
from tests.support.tiny_models import VOCAB_SIZE, edit_config, edit_weights, save_tiny_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0}
LONGROPE = {  # for the six pairs that rotate in a head of 16
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 64,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    },
}
_WINDOW = {"sliding_window": 20}
_QWEN_WINDOW = _WINDOW | {"use_sliding_window": True}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 5.0,
}
_GEMMA = _WINDOW | {"head_dim": 32, "query_pre_attn_scalar": 24}
GEMMA3 = _GEMMA | {"sliding_window_pattern": 2, "rope_scaling": LINEAR_ROPE}

# By name: the `model_type`, and what differs from the tiny shape.
NATIVE = {
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}),
    "gemma3_text": ("gemma3_text", GEMMA3),
    "gpt_oss": ("gpt_oss", _WINDOW | _EXPERTS | {"head_dim": 16}),
    "granite": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS | {"tie_word_embeddings": True}),
    "llama": ("llama", {}),
    "llama-tied-sharded": ("llama", {"tie_word_embeddings": True, "shard_size": "100KB"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama-3-rope": ("llama", {"rope_scaling": LLAMA3_ROPE, "rope_theta": 5000.0}),
    "llama-linear-rope": ("llama", {"rope_scaling": LINEAR_ROPE}),
    "mistral": ("mistral", _WINDOW | {"head_dim": 32}),
    "mixtral": ("mixtral", _WINDOW | _EXPERTS),
    "olmo2": ("olmo2", {}),
    "phi3": ("phi3", _WINDOW | {"partial_rotary_factor": 0.75}),
    "qwen2": ("qwen2", _QWEN_WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_scaling": YARN}),
    "qwen3_moe": ("qwen3_moe", _QWEN_EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "qwen3_moe-mixed": ("qwen3_moe", _QWEN_EXPERTS | _QWEN_WINDOW | {"mlp_only_layers": [0]}),
    "smollm3": ("smollm3", _QWEN_WINDOW | {"no_rope_layer_interval": 2}),
}
_NO_GROUPS = {"num_key_value_heads": 6}
FALLBACK = {
    "cohere2": ("cohere2", _WINDOW | {"sliding_window_pattern": 2, "logit_scale": 0.3}),
    "gemma": ("gemma", {"head_dim": 32}),
    "glm4": ("glm4", {"head_dim": 16}),
    "gpt2": ("gpt2", _NO_GROUPS),
    "gpt_neox": ("gpt_neox", _NO_GROUPS),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
    "olmoe": ("olmoe", {"num_experts": 6, "num_experts_per_tok": 3}),
    "opt": ("opt", {"word_embed_proj_dim": 48, "ffn_dim": 160, "init_std": 0.15}),
    "phi": ("phi", {}),
    "starcoder2": ("starcoder2", _WINDOW),
}


def save_named_model(folder, name, **changes):
    family, overrides = copy.deepcopy((NATIVE | FALLBACK)[name])  # transformers changes them
    overrides |= {"pad_token_id": None} | copy.deepcopy(changes)
    return save_tiny_model(folder, family, **overrides)


def with_mxfp4_experts(folder):
    """Give a saved gpt-oss random experts in MXFP4. Return each one's blocks and scales."""
    packed = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            packed[name] = blocks, scales

    edit_weights(folder, quantize)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return packed


def error_against_transformers(folder, lengths=(1, 15, 16, 17, 150), reference=None, **options):
    prompts = random_prompts(lengths, VOCAB_SIZE)
    if reference is None:
        # Only this implementation has soft caps and sinks.
        reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        expected = [reference(torch.tensor([prompt])).logits[0] for prompt in prompts]
        actual = paged_logits(decoder_for(folder, **options), prompts)
    return relative_error(torch.cat(actual), torch.cat(expected))
