"""A 16-bit copy of the FP8 blocks that a step's prefills attend to, for one layer at a time.

The prefills' kernel can widen FP8 itself, but does so again for every tile of queries. Widening is
exact, so both ways give the same bits.
"""

import dataclasses

import torch
import triton
import triton.language as tl

from baton.arithmetic import ceil_div
from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.kernels.launch import launch_options, wait_for_inputs
from baton.engines.builtin.kernels.online_softmax import (
    even_columns_first,
    head_tile,
    load_tile,
    product_dtype,
)
from baton.engines.builtin.layers.attention import Attention
from baton.engines.builtin.layers.fp8 import FP8

# Every copy takes this much, so that the warm-up sees it. It is 131,072 tokens of Llama 3.
COPY_BYTES = 2**29
MIN_QUERIES = 1024  # in the step; fewer gain too little
_POSITION_TILE = 32


class WidenedCache:
    """Attention reads `cache` through `batch`, in place of the step's own."""

    def __init__(self, source: KVCache, batch: Batch, cache: KVCache, blocks: slice) -> None:
        self._source = source
        self._blocks = batch.block_tables[blocks]
        self.cache = cache
        tables = torch.arange(-blocks.start, len(self._blocks), device=source.device)
        self.batch = dataclasses.replace(batch, block_tables=tables.int())

    @classmethod
    def if_faster(cls, source: KVCache, batch: Batch, dtype: torch.dtype) -> "WidenedCache | None":
        """The batch of a CUDA graph lists no sequences, so a graph never has one."""
        if source.spec.dtype != FP8:
            return None
        first = next((row for row, size in enumerate(batch.query_lens) if size > 1), None)
        if first is None or sum(batch.query_lens[first:]) < MIN_QUERIES:
            return None
        if head_tile(source.spec) != source.spec.head_size:  # its keys are reordered with padding
            return None
        spec = dataclasses.replace(source.spec, num_layers=1, dtype=product_dtype(dtype))
        starts, capacity = batch.block_table_starts, COPY_BYTES // spec.block_bytes
        blocks = slice(starts[first], starts[-1] + ceil_div(batch.seq_lens[-1], spec.block_size))
        if blocks.stop - blocks.start > capacity:
            return None
        return cls(source, batch, KVCache(spec, capacity, source.device), blocks)

    def fill(self, layer: Attention) -> Attention:
        """Copy a layer's keys and values. Return the layer that attends to the copy."""
        source, spec = self._source, self.cache.spec
        _widen[(len(self._blocks), spec.num_kv_heads, ceil_div(spec.block_size, _POSITION_TILE))](
            source.layers[layer.layer_index],
            self._blocks,
            self.cache.layers[0],
            *source.strides,
            *self.cache.strides[:2],
            spec.block_size,
            _POSITION_TILE,
            spec.head_size,
            **launch_options(source.device),
        )
        return dataclasses.replace(layer, layer_index=0)


@triton.jit(do_not_specialize_on_alignment=["blocks"])
def _widen(
    source: tl.tensor,
    blocks: tl.tensor,
    target: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    POSITION_STRIDE: tl.constexpr,
    VALUE_OFFSET: tl.constexpr,
    TARGET_BLOCK_STRIDE: tl.constexpr,
    TARGET_HEAD_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    POSITION_TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """Within a layer, the two caches have the same strides."""
    wait_for_inputs(EARLY_LAUNCH)
    index, head = tl.program_id(0), tl.program_id(1)
    source += tl.load(blocks + index).to(tl.int64) * BLOCK_STRIDE + head * HEAD_STRIDE
    target += index * TARGET_BLOCK_STRIDE + head * TARGET_HEAD_STRIDE
    places = tl.program_id(2) * POSITION_TILE + tl.arange(0, POSITION_TILE)
    exists = places < BLOCK_SIZE
    for is_value in tl.static_range(2):
        rows = places * POSITION_STRIDE + is_value * VALUE_OFFSET
        tile = load_tile(source + rows, exists, HEAD_SIZE, HEAD_SIZE).to(target.dtype.element_ty)
        if not is_value:
            tile = even_columns_first(tile)
        tl.store(target + rows[:, None] + tl.arange(0, HEAD_SIZE), tile, exists[:, None])
