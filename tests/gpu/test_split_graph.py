"""The split graph at full size: an 8B model's shape, two workers, one card or two."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

from baton.bench.shapes import write_shape
from tests.support.graphs import running_graph, split

SHAPE = "llama-3.1-8b"
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2


@pytest.fixture
def model(tmp_path):
    if torch.cuda.get_device_properties(0).total_memory < 70 * 2**30:
        pytest.skip("needs a GPU with 80 GB")
    folder = tmp_path / "model"
    folder.mkdir()
    write_shape(SHAPE, folder)
    return folder


def test_kv_cache_moves_from_gpu_to_gpu_behind_http(tmp_path, model):
    generator = random.Random(0)
    prompts = [generator.choices(range(3, 100_000), k=4096) for _ in range(12)]
    with running_graph(tmp_path, model, split({"load-format": "dummy", "device": None})) as graph:

        def ask(prompt):
            return graph.complete(prompt, max_tokens=32, extra_body={"ignore_eos": True})

        def transfer_seconds():
            return graph.metrics("decode-0").value("baton_kv_transfer_seconds_sum")

        answers, seconds = [], [0]
        for prompt in prompts[:4]:
            answers.append(ask(prompt))
            seconds.append(transfer_seconds())
        with ThreadPoolExecutor(8) as threads:
            answers += threads.map(ask, prompts[4:])
        graph.wait_until_idle()
        metrics = graph.metrics("decode-0")
        print(graph.output)

    print("ms to move 4,096 tokens:", [f"{(b - a) * 1e3:.1f}" for a, b in pairwise(seconds)])
    assert graph.output.count("Built-in engine on cuda") == 2
    assert graph.output.count("with exact numerics") == 2
    assert [each.usage.completion_tokens for each in answers] == [32] * 12
    assert len({each.choices[0].text for each in answers}) == 12
    assert metrics.value("baton_kv_transfers_total", outcome="ok") == 12
    assert metrics.value("baton_kv_transfer_bytes_total") == 12 * 4096 * TOKEN_BYTES
    assert metrics.value("baton_prompt_tokens_total", source="computed") == 0
