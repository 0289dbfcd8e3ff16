"""Small random models in Hugging Face's format, written by `transformers` itself."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
EOS_TOKEN_ID = 2
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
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


def save_tiny_model(folder, family="llama", seed=0, shard_size="1GB", **overrides):
    """Write a config, float32 weights and a tokenizer into `folder`, and return it as a string."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY_SHAPE | overrides))
    with torch.no_grad():
        # Norm weights start at one and biases at zero, which would hide their being ignored.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    save_byte_tokenizer(folder)
    return str(folder)


def save_byte_tokenizer(folder, vocab_size=VOCAB_SIZE):
    """One token for each byte; made-up words fill the rest of a larger vocabulary."""
    pieces = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"Ġword{index}" for index in range(vocab_size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|pad|>",
        "chat_template": CHAT_TEMPLATE,
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
