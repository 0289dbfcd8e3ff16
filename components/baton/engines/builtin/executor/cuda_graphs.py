"""Decode steps replayed from CUDA graphs, one for each padded batch size."""

import bisect
from collections.abc import Sequence

import torch
from tqdm import tqdm

from baton.engines.builtin.executor.batch import Batch, Span, pack
from baton.engines.builtin.executor.staging import staged
from baton.engines.builtin.models.decoder import Decoder

_LARGEST_GRAPH = 512  # beyond this a step is long enough to hide its own launches


def graph_sizes(max_batch_size: int) -> list[int]:
    largest = min(max_batch_size, _LARGEST_GRAPH)
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32))
    return [size for size in sizes if size < largest] + [largest]


class DecodeGraphs:
    def __init__(self, decoder: Decoder, cache: torch.Tensor, max_batch_size: int) -> None:
        self._block_size = cache.shape[4]
        self._sizes = graph_sizes(max_batch_size)
        self.largest = self._sizes[-1]
        longest_table = -(-decoder.config.context // self._block_size)
        capacity = len(pack([], self._block_size, self.largest)) + self.largest * longest_table
        self._input = torch.zeros(capacity, dtype=torch.int32, device=decoder.device)
        self._output = cache.new_empty(self.largest, decoder.config.hidden_size)
        self._graphs: dict[int, tuple[Batch, torch.cuda.CUDAGraph]] = {}
        memory_pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # The largest goes first, so that the others fit into the memory that it takes.
        for size in tqdm(self._sizes[::-1], "Capturing CUDA graphs", unit="graph", mininterval=0.5):
            batch, graph = Batch.view(self._input, [1] * size), torch.cuda.CUDAGraph()
            self._write([], size)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                decoder.hidden_states(batch, cache)  # cuBLAS sets itself up on first use
                # Other threads, NIXL's among them, may call CUDA meanwhile.
                graph.capture_begin(memory_pool, capture_error_mode="thread_local")
                self._output[:size] = decoder.hidden_states(batch, cache)
                graph.capture_end()
            stream.synchronize()
            self._graphs[size] = batch, graph

    def load(self, spans: Sequence[Span]) -> Batch:
        """Put spans of one token each into the graphs' input."""
        size = self._sizes[bisect.bisect_left(self._sizes, len(spans))]
        self._write(spans, size)
        return self._graphs[size][0]

    def replay(self, batch: Batch) -> torch.Tensor:
        """The hidden states of the batch just loaded. The next replay overwrites them."""
        self._graphs[len(batch.query_lens)][1].replay()
        return self._output

    def _write(self, spans: Sequence[Span], size: int) -> None:
        packed = staged(pack(spans, self._block_size, size - len(spans)), self._input.device)
        self._input[: len(packed)].copy_(packed, non_blocking=True)
