"""vLLM's server, with the weights that Baton's `--load-format dummy` gives a Qwen3-MoE shape.

    python -m tests.gpu.vllm_peer --model FOLDER --load-format baton [vLLM's flags]

vLLM's own dummy weights make all logits tie. Greedy streams then repeat one token, and a step reads
few experts.
"""

import runpy

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from baton.engines.builtin.models.checkpoint import DummyCheckpoint


def tensor_shapes(config):
    hidden, head, size = config.hidden_size, config.head_dim, config.moe_intermediate_size
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "mlp.gate": (config.num_experts, hidden),
    }
    for expert in range(config.num_experts):
        for part, shape in (("gate", (size, hidden)), ("up", (size, hidden))):
            layer[f"mlp.experts.{expert}.{part}_proj"] = shape
        layer[f"mlp.experts.{expert}.down_proj"] = (hidden, size)
    for index in range(config.num_hidden_layers):
        yield from ((f"model.layers.{index}.{name}", shape) for name, shape in layer.items())
    yield "model.norm", (hidden,)
    yield from ((name, (config.vocab_size, hidden)) for name in ("model.embed_tokens", "lm_head"))


@register_model_loader("baton")
class BatonDummyLoader(BaseModelLoader):
    def download_model(self, model_config):
        pass

    def load_weights(self, model, model_config):
        checkpoint = DummyCheckpoint(torch.device("cuda"), model_config.dtype)
        shapes = {f"{name}.weight": shape for name, shape in tensor_shapes(model_config.hf_config)}
        # vLLM has changed the default type, and the random numbers follow it.
        torch.set_default_dtype(torch.float32)
        model.load_weights((name, checkpoint.tensor(name, *shapes[name])) for name in shapes)
        torch.set_default_dtype(model_config.dtype)


if __name__ == "__main__":
    runpy.run_module("vllm.entrypoints.openai.api_server", run_name="__main__")
