"""The softmax of each split of a token's keys, which one kernel stores and the next merges."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.arithmetic import next_power_of_2
from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.kernels.launch import launch_options, wait_for_inputs
from baton.engines.builtin.kernels.online_softmax import (
    NO_MAX,
    head_tile,
    merge,
    no_keys,
    normalized,
    with_sinks,
)
from baton.engines.builtin.layers.attention import Attention

_SPLITS_PER_LOAD = tl.constexpr(8)


class SplitResults(NamedTuple):
    accs: torch.Tensor  # [split, head, dim]
    maxima_and_sums: torch.Tensor  # [split, head, 2]

    @classmethod
    def empty(cls, num_splits: int, layer: Attention, q: torch.Tensor) -> "SplitResults":
        accs = q.new_empty((num_splits, layer.num_heads, layer.head_size), dtype=torch.float32)
        return cls(accs, accs.new_empty((num_splits, layer.num_heads, 2)))


def merge_splits(
    layer: Attention,
    results: SplitResults,
    cu_splits: torch.Tensor,
    cache: KVCache,
    batch: Batch,
    output: torch.Tensor,
) -> None:
    """Fill the rows of the tokens that have splits in `cu_splits`, and zero those of padding."""
    group_size = layer.num_heads // layer.num_kv_heads
    _merge_splits[(layer.num_kv_heads, len(cu_splits) - 1)](
        *results,
        cu_splits,
        batch.slot_mapping,
        layer.sinks,
        layer.kv_scales,
        output,
        group_size,
        next_power_of_2(group_size),
        layer.head_size,
        head_tile(cache.spec),
        **launch_options(output.device),
    )


@triton.jit
def store_split(
    accs: tl.tensor,
    maxima_and_sums: tl.tensor,
    parts: tl.tensor,
    exists: tl.tensor,
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    HEAD_SIZE: tl.constexpr,
) -> None:
    """`parts` has each row's place: its split's number times the heads, plus its head."""
    columns = tl.arange(0, acc.shape[1])[None, :]
    mask = exists[:, None] & (columns < HEAD_SIZE)
    tl.store(accs + parts[:, None] * HEAD_SIZE + columns, acc, mask)
    tl.store(maxima_and_sums + parts * 2, row_max, exists)
    tl.store(maxima_and_sums + parts * 2 + 1, row_sum, exists)


@triton.jit
def _merge_splits(
    accs: tl.tensor,
    maxima_and_sums: tl.tensor,
    cu_splits: tl.tensor,
    slot_mapping: tl.tensor,
    sinks: tl.tensor,
    kv_scales: tl.tensor,
    output: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """One program for each token and KV head."""
    wait_for_inputs(EARLY_LAUNCH)
    token, num_heads = tl.program_id(1), tl.num_programs(0) * GROUP_SIZE
    rows, columns = tl.arange(0, GROUP_TILE), tl.arange(0, HEAD_TILE)[None, :]
    heads = (tl.program_id(0) * GROUP_SIZE + rows).to(tl.int64)
    start, end = tl.load(cu_splits + token), tl.load(cu_splits + token + 1)
    if (start == end) & (tl.load(slot_mapping + token) >= 0):
        return  # the row is another kernel's, which may be writing it
    acc, row_max, row_sum = no_keys(GROUP_TILE, HEAD_TILE)
    for first in range(start, end, _SPLITS_PER_LOAD):
        for step in tl.static_range(_SPLITS_PER_LOAD):
            parts = (first + step) * num_heads + heads
            used = rows < tl.where(first + step < end, GROUP_SIZE, 0)
            acc_ptrs = accs + parts[:, None] * HEAD_SIZE + columns
            acc, row_max, row_sum = merge(
                acc,
                row_max,
                row_sum,
                tl.load(acc_ptrs, used[:, None] & (columns < HEAD_SIZE), 0.0),
                tl.load(maxima_and_sums + parts * 2, used, NO_MAX),
                tl.load(maxima_and_sums + parts * 2 + 1, used, 0.0),
            )
    if sinks is not None:
        row_sinks = tl.load(sinks + heads, rows < GROUP_SIZE, 0.0)
        acc, row_max, row_sum = with_sinks(acc, row_max, row_sum, row_sinks)
    if kv_scales is not None:
        acc *= tl.load(kv_scales + tl.num_programs(0) + tl.program_id(0))
    output_ptrs = output + (token * num_heads + heads)[:, None] * HEAD_SIZE + columns
    mask = (rows < GROUP_SIZE)[:, None] & (columns < HEAD_SIZE)
    tl.store(output_ptrs, normalized(acc, row_sum), mask)
