"""Tries at the start whether this GPU and this compiler keep what exact numerics assume of them.

The kernels count on each of the tensor cores' instructions to add in the same order.
"""

import random

import torch

from baton.arithmetic import ceil_div
from baton.engines.builtin.core import ScheduledSequence, SchedulerOutput
from baton.engines.builtin.executor.attention_plan import MAX_SPLIT_QUERIES, MIN_SPLIT_KEYS
from baton.engines.builtin.executor.kv_cache import KVCache, KVCacheSpec
from baton.engines.builtin.executor.model_runner import ModelRunner
from baton.engines.builtin.models.model import Model

_LAST_CHUNKS = (50, 20, 8, 1, 1, 1, 1)  # each size takes other kernels


@torch.inference_mode()
def chunks_give_the_same_bits(model: Model, spec: KVCacheSpec) -> bool:
    """Compute the end of a long sequence whole, and again in ever smaller chunks.

    Attention splits the keys of the chunks, and not those of the whole. One block of zeros stands
    for the tokens before them.
    """
    seq_len = min(MIN_SPLIT_KEYS + sum(_LAST_CHUNKS), model.config.max_model_len)
    length = min(MAX_SPLIT_QUERIES + sum(_LAST_CHUNKS), seq_len)
    token_ids = random.Random(0).choices(range(model.config.vocab_size), k=length)
    cached = seq_len - length
    table = [0] * (cached // spec.block_size)
    table += range(1, 1 + ceil_div(seq_len, spec.block_size) - len(table))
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
