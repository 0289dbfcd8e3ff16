"""Counts the experts that a decode step of 64 greedy streams reads, with Baton's dummy weights.

python -m tests.gpu.expert_spread baton|vllm FOLDER
"""

import asyncio
import os
import sys
from statistics import fmean
from unittest.mock import patch

import numpy as np

from baton.engines.builtin.layers.moe import MixtureOfExperts
from tests.support.engines import BuiltinKit, answer, request, running
from tests.support.paged import random_prompts

STREAMS, OUTPUT, TOP_K = 64, 48, 8
PROMPTS = random_prompts([1024] * STREAMS, 150_000)


async def in_baton(folder):
    counts, call = [], MixtureOfExperts.__call__

    def counting(mixture, rows):
        if len(rows) == STREAMS:
            counts.append(len(mixture.router(rows).topk(TOP_K).indices.unique()))
        return call(mixture, rows)

    options = {"load_format": "dummy", "cuda_graphs": False, "short_steps": False}
    kit = BuiltinKit(folder, device="cuda", num_blocks=2400, **options)
    async with running(kit.spec()) as engine:
        with patch.object(MixtureOfExperts, "__call__", counting):
            await asyncio.gather(*(answer(engine, request(each, OUTPUT)) for each in PROMPTS))
    return counts


def in_vllm(folder):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    import tests.gpu.vllm_peer  # noqa: F401

    options = {"enforce_eager": True, "enable_return_routed_experts": True, "max_model_len": 2048}
    memory = {"kv_cache_memory_bytes": 7 * 2**30, "gpu_memory_utilization": 0.3}
    llm = LLM(folder, load_format="baton", **options, **memory)
    greedy = SamplingParams(temperature=0, max_tokens=OUTPUT, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": each} for each in PROMPTS], greedy)
    routed = np.stack([each.outputs[0].routed_experts[1 - OUTPUT :] for each in results], axis=2)
    return [len(np.unique(layer)) for step in routed for layer in step]


if __name__ == "__main__":
    engine, folder = sys.argv[1:]
    counts = asyncio.run(in_baton(folder)) if engine == "baton" else in_vllm(folder)
    print(f"{engine}: a layer reads {fmean(counts):.1f} experts, as the mean of {len(counts):,}")
