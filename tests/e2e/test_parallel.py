"""Workers of several ranks behind HTTP, with another size on each side of the handoff."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.graphs import LETTERS, group, running_graph
from tests.support.paged import random_prompts
from tests.support.ranks import WIDE_SHAPE, followers_of, has_ended
from tests.support.tiny_families import save_named_model
from tests.support.tiny_models import VOCAB_SIZE

PAIRS = [(1, 2), (2, 1), (2, 2), (4, 2)]
NEW_TOKENS = 24


def greedy_text(folder, prompt):
    banned = sorted(set(range(VOCAB_SIZE)) - set(LETTERS["allowed_token_ids"]))
    (output,) = AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False, suppress_tokens=banned
    )
    return AutoTokenizer.from_pretrained(folder).decode(output[len(prompt) :])


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_every_pair_of_sizes_gives_the_text_of_transformers(tmp_path, name):
    model = save_named_model(tmp_path / "model", name, **WIDE_SHAPE)
    workers = {
        f"{role}{size}": group(role, {"tensor-parallel-size": size, "num-kv-blocks": 64})
        for pair in PAIRS
        for role, size in zip(("prefill", "decode"), pair, strict=True)
    }
    if name == "qwen3_moe":
        workers["prefill4"]["args"]["expert-parallel-size"] = 2
    prompts = random_prompts([70, 33, 100, 150], VOCAB_SIZE)
    with running_graph(tmp_path, model, workers) as graph:
        members, ranks = graph.members(), followers_of(graph.process.pid)
        for (source, target), prompt in zip(PAIRS, prompts, strict=True):
            pins = {
                "prefill_worker_id": members[f"prefill{source}-0"].worker_id,
                "decode_worker_id": members[f"decode{target}-0"].worker_id,
            }
            extra = LETTERS | {"nvext": pins | {"extra_fields": ["worker_id"]}}
            reply = graph.complete(prompt, max_tokens=NEW_TOKENS, extra_body=extra)
            assert pins.items() <= reply.nvext["worker_id"].items()
            assert reply.choices[0].text == greedy_text(model, prompt)
        graph.wait_until_idle()
        for size, count in ((1, 1), (2, 3)):
            metrics = graph.metrics(f"decode{size}-0")
            assert metrics.value("baton_kv_transfers_total", outcome="ok") == count
            assert metrics.value("baton_prompt_tokens_total", source="computed") == 0
        assert graph.stop() == 0
        assert len(ranks) == 5 and all(map(has_ended, ranks))
