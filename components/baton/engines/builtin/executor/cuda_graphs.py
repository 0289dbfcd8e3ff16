"""Decode steps replayed from CUDA graphs, one for each padded batch size."""

import bisect
from collections.abc import Sequence

import torch
from tqdm import tqdm

from baton.arithmetic import ceil_div
from baton.engines.builtin.core import ScheduledSequence
from baton.engines.builtin.executor.batch import Batch, pack
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.executor.staging import pinned_for
from baton.engines.builtin.models.decoder import Decoder

_LARGEST_GRAPH = 512  # beyond this a step is long enough to hide its own launches


def graph_sizes(max_batch_size: int) -> list[int]:
    largest = min(max_batch_size, _LARGEST_GRAPH)
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32))
    return [size for size in sizes if size < largest] + [largest]


class DecodeGraphs:
    def __init__(self, model: Decoder, cache: KVCache, max_batch_size: int) -> None:
        self._block_size = cache.spec.block_size
        self._sizes = graph_sizes(max_batch_size)
        self.max_batch_size = largest = self._sizes[-1]
        max_table_len = ceil_div(model.config.max_model_len, self._block_size)
        capacity = len(pack([], self._block_size, largest)) + largest * max_table_len
        self._input = torch.zeros(capacity, dtype=torch.int32, device=model.device)
        self._output = model.embed_tokens.new_empty(largest, model.config.hidden_size)
        self._graphs: dict[int, tuple[Batch, torch.cuda.CUDAGraph]] = {}
        memory_pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # The largest goes first, so that the others fit into the memory that it takes.
        for size in tqdm(self._sizes[::-1], "Capturing CUDA graphs", unit="graph", mininterval=0.5):
            batch, graph = Batch.view(self._input, [1] * size), torch.cuda.CUDAGraph()
            self._write([], size)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                model(batch, cache)  # cuBLAS sets itself up on first use
                # Other threads, NIXL's among them, may call CUDA meanwhile.
                graph.capture_begin(memory_pool, capture_error_mode="thread_local")
                self._output[:size] = model(batch, cache)
                graph.capture_end()
            stream.synchronize()
            self._graphs[size] = batch, graph

    def load(self, sequences: Sequence[ScheduledSequence]) -> Batch:
        """Put sequences with one token each into the graphs' input."""
        size = self._sizes[bisect.bisect_left(self._sizes, len(sequences))]
        self._write(sequences, size)
        return self._graphs[size][0]

    def replay(self, batch: Batch) -> torch.Tensor:
        """The hidden states of the batch just loaded. The next replay overwrites them."""
        self._graphs[len(batch.query_lens)][1].replay()
        return self._output

    def _write(self, sequences: Sequence[ScheduledSequence], size: int) -> None:
        array = pack(sequences, self._block_size, size - len(sequences))
        packed = pinned_for(array, self._input.device)
        self._input[: len(packed)].copy_(packed, non_blocking=True)
