"""Tries at the start whether this GPU and this compiler keep what exact numerics assume of them.

The kernels count on each of the tensor cores' instructions to add in the same order.
"""

import random

import torch

from baton.arithmetic import ceil_div
from baton.engines.builtin.core import ScheduledSequence, SchedulerOutput
from baton.engines.builtin.executor.attention_plan import (
    MAX_SPLIT_QUERIES,
    MIN_SPLIT_KEYS,
    SEGMENT_STEP,
)
from baton.engines.builtin.executor.kv_cache import KVCache, KVCacheSpec
from baton.engines.builtin.executor.model_runner import ModelRunner
from baton.engines.builtin.models.model import Model

_LAST_CHUNKS = (50, 20, 8, 1, 1, 1, 1)  # each size takes other kernels
_SPLITTING_DEVICES = ("cuda",)


@torch.inference_mode()
def chunks_give_the_same_bits(model: Model, spec: KVCacheSpec) -> bool:
    """Compute some tokens whole and in ever smaller chunks: a sequence's first, then later ones."""
    max_len = model.config.max_model_len
    length = min(max(SEGMENT_STEP, MAX_SPLIT_QUERIES) + sum(_LAST_CHUNKS), max_len)
    if not _chunks_match(model, spec, 0, length):
        return False
    # Further on in a sequence, a GPU splits the keys of those chunks, but not those of the whole.
    seq_len = MIN_SPLIT_KEYS + sum(_LAST_CHUNKS)
    if model.device.type not in _SPLITTING_DEVICES or seq_len > max_len:
        return True
    return _chunks_match(model, spec, seq_len - length, length)


def _chunks_match(model: Model, spec: KVCacheSpec, cached: int, length: int) -> bool:
    """One block of zeros stands for all those of the `cached` tokens."""
    token_ids = random.Random(0).choices(range(model.config.vocab_size), k=length)
    table = [0] * (cached // spec.block_size)
    table += range(1, 1 + ceil_div(cached + length, spec.block_size) - len(table))
    runner = ModelRunner(model, KVCache(spec, table[-1] + 1, model.device))

    def hidden_states(start: int, end: int) -> torch.Tensor:
        chunk = ScheduledSequence(0, token_ids[start:end], cached + start, table)
        return runner.forward(SchedulerOutput([chunk]))

    whole, end = hidden_states(0, length), length
    for size in reversed(_LAST_CHUNKS):
        start = max(end - size, 0)
        # A model that overflows gives NaN, which equals nothing, so the bytes are compared.
        if start < end and not torch.equal(
            *(states.view(torch.uint8) for states in (hidden_states(start, end), whole[start:end]))
        ):
            return False
        end = start
    return True
