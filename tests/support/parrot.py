"""A tiny model that says what its prompt tells it to, to test what reads a model's output.

--logits-processor tests.support.parrot:factory
"""

import functools
import re
from pathlib import Path

from tokenizers import Tokenizer

from tests.support.tiny_models import EOS_TOKEN_ID, VOCAB_SIZE, save_tiny_model

# Models that reason or call tools have these as single tokens, and the parsers count on it.
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def say(text):
    return f"[say]{text}[/say]"


def save_parrot(folder):
    save_tiny_model(folder, vocab_size=VOCAB_SIZE + len(_TAGS))
    path = str(Path(folder, "tokenizer.json"))
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_tokens(_TAGS)
    tokenizer.save(path)
    return str(folder)


@functools.cache
def _tokenizer(model):
    return Tokenizer.from_file(str(Path(model, "tokenizer.json")))


def factory(info):
    tokenizer = _tokenizer(info.model)

    def recite(prompt_ids, output_ids, logits):
        if lines := re.findall(r"\[say](.*?)\[/say]", tokenizer.decode(prompt_ids), re.DOTALL):
            script = [*tokenizer.encode(lines[-1]).ids, EOS_TOKEN_ID]
            logits[script[min(len(output_ids), len(script) - 1)]] += 1000

    return recite
