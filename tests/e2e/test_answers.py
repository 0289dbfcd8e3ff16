"""A split request gives the answer of an unsplit one, and of `transformers`."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.graphs import SMOL

BLOCK = 32
LENGTHS = [1, BLOCK - 1, BLOCK, BLOCK + 1, 1500]
NEW_TOKENS = 12
WORDS = ["river", "stone", "bright", "carry", "winter", "garden", "slowly", "engine", "market"]


class Reference:
    def __init__(self):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(SMOL)
        self.model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)

    def prompt(self, length, seed):
        """Made-up prose. Prompts with different seeds share no block, so none is found cached."""
        words = random.Random(seed).choices(WORDS, k=length)
        return [1000 + seed, *self.tokenizer.encode(" " + " ".join(words))][:length]

    def answer(self, prompt):
        import torch

        ids = torch.tensor([prompt])
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False
        )
        return self.tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def reference():
    return Reference()


def answers(graph, prompts):
    def ask(prompt):
        return graph.complete(prompt, max_tokens=NEW_TOKENS).choices[0].text

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(ask, prompts))


def handoff_counts(graph):
    decode, prefill = graph.metrics("decode-0"), graph.metrics("prefill-0")
    return {
        "prefilled": prefill.value("baton_prompt_tokens_total", source="computed"),
        "transferred": decode.value("baton_prompt_tokens_total", source="transferred"),
        "computed": decode.value("baton_prompt_tokens_total", source="computed"),
        "ok": decode.value("baton_kv_transfers_total", outcome="ok"),
        "recomputed": decode.value("baton_kv_transfers_total", outcome="recomputed"),
    }


def check_together(prompts, reference, split_graph, unsplit_graph):
    expected = [reference.answer(prompt) for prompt in prompts]
    assert all(expected)
    before = handoff_counts(split_graph)
    assert answers(split_graph, prompts) == expected
    assert answers(unsplit_graph, prompts) == expected
    split_graph.wait_until_idle()
    unsplit_graph.wait_until_idle()
    tokens = sum(map(len, prompts))
    assert {name: n - before[name] for name, n in handoff_counts(split_graph).items()} == {
        "prefilled": tokens,
        "transferred": tokens,
        "computed": 0,
        "ok": len(prompts),
        "recomputed": 0,
    }


@pytest.mark.parametrize("length", LENGTHS)
def test_one_prompt(length, reference, split_graph, unsplit_graph):
    prompt = reference.prompt(length, seed=100 + length)
    assert len(prompt) == length
    check_together([prompt], reference, split_graph, unsplit_graph)


def test_sixteen_prompts_at_once(reference, split_graph, unsplit_graph):
    lengths = [*LENGTHS, 200, 500, *(LENGTHS[:-1] * 3)][:16]
    prompts = [reference.prompt(length, seed) for seed, length in enumerate(lengths)]
    check_together(prompts, reference, split_graph, unsplit_graph)


def test_a_streamed_chat_is_the_unsplit_answer(split_graph, unsplit_graph):
    question = "What is the capital of France?"
    whole = unsplit_graph.chat(question, max_tokens=40)
    *chunks, last = split_graph.chat(
        question, max_tokens=40, stream=True, stream_options={"include_usage": True}
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "Paris" in text
    assert len(chunks) > 3
    assert text == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.usage.total_tokens == whole.usage.total_tokens
