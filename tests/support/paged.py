"""Runs a decoder by hand over ragged sequences in scattered blocks."""

import random

import torch

from baton.arithmetic import ceil_div
from baton.engines.builtin.core import ScheduledSequence
from baton.engines.builtin.executor.batch import BatchBuilder
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.models.loader import load_model
from baton.engines.builtin.options import BuiltinOptions


def decoder_for(folder, device="cpu", dtype="float32", backend=None, **options):
    return load_model(BuiltinOptions(str(folder), device=device, dtype=dtype, **options), backend)


def scheduled(token_ids, start, block_table, block_size):
    num_blocks = ceil_div(start + len(token_ids), block_size)
    return ScheduledSequence(0, token_ids, start, block_table[:num_blocks])


def batch_of(sequences, block_size, device, exact=True):
    builder = BatchBuilder(sequences, block_size, exact)
    return builder.upload(builder.shape, device)


def scattered_tables(lengths, block_size, seed=0):
    """A block table for each length, and how many blocks there are in all."""
    counts = [ceil_div(length, block_size) for length in lengths]
    blocks = list(range(sum(counts) + 3))
    random.Random(seed).shuffle(blocks)
    return [[blocks.pop() for _ in range(count)] for count in counts], sum(counts) + 3


def random_prompts(lengths, vocab_size, seed=0):
    generator = random.Random(seed)
    return [generator.choices(range(vocab_size), k=length) for length in lengths]


def paged_logits(decoder, prompts, block_size=16, chunk_sizes=(1, 1, 7, 40), seed=0):
    """Every position's logits for each prompt, computed in mixed batches of random chunks."""
    generator = random.Random(seed)
    tables, num_blocks = scattered_tables(map(len, prompts), block_size, seed)
    cache = KVCache(decoder.kv_cache_spec(block_size), num_blocks, decoder.device)
    done, logits = [0] * len(prompts), [[] for _ in prompts]
    while unfinished := [
        index for index, prompt in enumerate(prompts) if done[index] < len(prompt)
    ]:
        spans = {}
        for index in unfinished:
            end = done[index] + generator.choice(chunk_sizes)
            spans[index] = scheduled(
                prompts[index][done[index] : end], done[index], tables[index], block_size
            )
        order = sorted(spans, key=lambda index: len(spans[index].token_ids) > 1)
        batch = batch_of([spans[index] for index in order], block_size, decoder.device)
        rows = decoder.lm_head(decoder(batch, cache))
        for index, part in zip(order, rows.split(batch.query_lens), strict=True):
            logits[index].append(part.float().cpu())
            done[index] = spans[index].end
    return [torch.cat(parts) for parts in logits]


def relative_error(actual, expected):
    """NaN if either has one, which fails every comparison."""
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return ((actual - expected).norm() / expected.norm()).item()
