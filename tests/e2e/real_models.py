"""Serves real models, split, and compares their greedy text with that of `transformers`.

    python -m tests.e2e.real_models [--sizes PREFILL DECODE] [MODEL ...]

It downloads gigabytes, so it is not one of the tests.
"""

import argparse
import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.graphs import group, running_graph

MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "openai-community/gpt2"]
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Once upon a time, in a village by the sea, " * 12,
]
NEW_TOKENS = 24


def reference_texts(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        (output,) = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        new_ids = output[inputs.input_ids.shape[1] :]
        texts.append(tokenizer.decode(new_ids, skip_special_tokens=True))
    return texts


def served_texts(name, sizes):
    roles = zip(("prefill", "decode"), sizes, strict=True)
    workers = {role: group(role, {"tensor-parallel-size": size}) for role, size in roles}
    with tempfile.TemporaryDirectory() as folder, running_graph(folder, name, workers) as graph:
        texts = [graph.complete(each, max_tokens=NEW_TOKENS).choices[0].text for each in PROMPTS]
        transfers = graph.metrics("decode-0").value("baton_kv_transfers_total", outcome="ok")
        assert transfers == len(PROMPTS)
        return texts


def main(names, sizes):
    num_different = 0
    for name in names:
        for served, expected in zip(served_texts(name, sizes), reference_texts(name), strict=True):
            num_different += served != expected
            verdict = "equal" if served == expected else f"transformers gives {expected!r}"
            print(f"{name}: {served!r}: {verdict}")
    return num_different


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--sizes", nargs=2, type=int, default=[1, 1], help="tensor-parallel sizes")
    sys.exit(main(**vars(parser.parse_args())))
