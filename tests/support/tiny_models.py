"""Small random models in Hugging Face's format, written by `transformers` itself."""

import json
from pathlib import Path

from baton.bench.shapes import BYTE_VOCAB_SIZE as VOCAB_SIZE
from baton.bench.shapes import save_byte_tokenizer

EOS_TOKEN_ID = 2
TINY_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": EOS_TOKEN_ID,
}


def save_tiny_model(
    folder, family="llama", seed=0, shard_size="1GB", start_token=False, **overrides
):
    """Write a config, float32 weights and a tokenizer into `folder`, and return it as a string."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY_SHAPE | overrides))
    with torch.no_grad():
        # Norm weights start at one and biases at zero, which would hide their being ignored.
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("bias"):
                parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    save_byte_tokenizer(folder)
    if start_token:
        add_special_tokens(folder)
    return str(folder)


def add_special_tokens(folder, template="<|im_start|> $A"):
    """Make the tokenizer add them to every text. By default it adds a start token, as Llama 3's."""
    from tokenizers import Tokenizer, processors

    path = str(Path(folder, "tokenizer.json"))
    tokenizer = Tokenizer.from_file(path)
    added = [(name, tokenizer.token_to_id(name)) for name in template.split() if name != "$A"]
    adding = processors.TemplateProcessing(template, special_tokens=added)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), adding])
    tokenizer.save(path)


def edit_json(path, **changes):
    """A value of None removes its key. A file that is missing is made."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def edit_config(folder, **changes):
    edit_json(Path(folder, "config.json"), **changes)


def edit_weights(folder, edit):
    from safetensors.torch import load_file, save_file

    path = Path(folder, "model.safetensors")
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})
