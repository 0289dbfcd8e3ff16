"""Steps replayed from CUDA graphs, one for each padded shape."""

import bisect

import torch
from tqdm import tqdm

from baton.arithmetic import ceil_div
from baton.engines.builtin.executor.attention_plan import (
    MAX_SPLIT_STEP_TOKENS,
    MAX_TILE_SPLITS,
    QUERY_TILE_TOKENS,
)
from baton.engines.builtin.executor.batch import Batch, BatchBuilder, BatchShape
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.executor.padding import padded_size, padded_sizes
from baton.engines.builtin.executor.staging import pinned_for
from baton.engines.builtin.models.model import Model

# Beyond these a step is long enough to hide its own launches.
_MAX_DECODES, MAX_GRAPH_TOKENS = 512, 2048
# A step that needs more than its graph has room for takes a larger graph, or none.
_SPLITS_PER_DECODE, _SPARE_SPLITS, _SPARE_QUERY_TILES = 8, 64, 8


def graph_shapes(max_batch_size: int, max_num_tokens: int) -> list[BatchShape]:
    """In rising order. Those for decodes alone launch no kernel for prefills."""

    def shape(num_tokens: int, num_decodes: int, num_query_tiles: int) -> BatchShape:
        num_splits = num_decodes * _SPLITS_PER_DECODE + _SPARE_SPLITS
        return BatchShape(num_tokens, num_decodes, num_splits, num_query_tiles)

    max_decodes = padded_size(min(max_batch_size, _MAX_DECODES))
    shapes = [shape(size, size, 0) for size in padded_sizes(max_decodes)]
    sizes = padded_sizes(min(max_num_tokens, MAX_GRAPH_TOKENS))
    # Up to about a hundred tokens, a step takes as long as reading the weights.
    for size in {size for size in sizes if size % 32 == 0} | {sizes[-1]}:
        num_query_tiles = ceil_div(size, QUERY_TILE_TOKENS) + _SPARE_QUERY_TILES
        shapes.append(shape(size, min(size, max_decodes), num_query_tiles))
        if size <= MAX_SPLIT_STEP_TOKENS:
            shapes.append(shapes[-1]._replace(num_query_tiles=0, num_tile_splits=MAX_TILE_SPLITS))
    return sorted(shapes)


class StepGraphs:
    def __init__(
        self, model: Model, cache: KVCache, max_batch_size: int, max_num_tokens: int
    ) -> None:
        self._model = model
        self._shapes = graph_shapes(max_batch_size, max_num_tokens)
        largest, block_size = self._shapes[-1], cache.spec.block_size
        idle = BatchBuilder([], block_size, model.backend.exact)
        max_table_len = ceil_div(model.config.max_model_len, block_size)
        num_tables = max(
            shape.num_decodes + shape.num_query_tiles + shape.num_tile_splits
            for shape in self._shapes
        )
        capacity = max(len(idle.pack(shape)) for shape in self._shapes) + num_tables * max_table_len
        self._input = torch.zeros(capacity, dtype=torch.int32, device=model.device)
        self._output = model.new_states(largest.num_tokens)
        self._graphs: dict[BatchShape, tuple[Batch, torch.cuda.CUDAGraph]] = {}
        memory_pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # The largest goes first, so that the others fit into the memory that it takes.
        for shape in tqdm(
            self._shapes[::-1], "Capturing CUDA graphs", unit="graph", mininterval=0.5
        ):
            batch, graph = idle.view(self._input, shape), torch.cuda.CUDAGraph()
            self._write(idle, shape)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                _run(model, batch, cache)  # cuBLAS sets itself up on first use
                # Other threads, NIXL's among them, may call CUDA meanwhile.
                graph.capture_begin(memory_pool, capture_error_mode="thread_local")
                for index, states in enumerate(_run(model, batch, cache)):
                    self._output[index, : shape.num_tokens] = states
                graph.capture_end()
            stream.synchronize()
            self._graphs[shape] = batch, graph

    def load(self, builder: BatchBuilder) -> Batch | None:
        """Put a step into the input of the smallest graph that holds it, if any does."""
        for shape in self._shapes[bisect.bisect_left(self._shapes, builder.shape) :]:
            if shape.holds(builder.shape):
                self._write(builder, shape)
                return self._graphs[shape][0]
        return None

    def replay(self, batch: Batch, indices: torch.Tensor) -> torch.Tensor:
        """The hidden states of those tokens of the batch just loaded."""
        self._graphs[batch.shape][1].replay()
        if batch.shape.has_prefills:
            return self._model.finish(*self._output.index_select(1, indices))
        return self._output[0].index_select(0, indices)

    def _write(self, builder: BatchBuilder, shape: BatchShape) -> None:
        packed = pinned_for(builder.pack(shape), self._input.device)
        self._input[: len(packed)].copy_(packed, non_blocking=True)


def _run(model: Model, batch: Batch, cache: KVCache) -> tuple[torch.Tensor, ...]:
    """Few of a prefill's tokens need logits, so its graph ends where the cache is filled."""
    if batch.shape.has_prefills:
        return model.fill_cache(batch, cache)
    return (model(batch, cache),)
