"""Puts a scheduled step on the device. Nothing here waits for the device until `wait`."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import torch

from baton.contract import Failure
from baton.engines.builtin.core.step import Chunk, SampledToken, Step
from baton.engines.builtin.executor.batch import Batch, Span
from baton.engines.builtin.executor.cuda_graphs import DecodeGraphs
from baton.engines.builtin.executor.staging import Download, upload
from baton.engines.builtin.models.decoder import Decoder, ImageRows
from baton.engines.builtin.sampling.logits_processing import Draw, steer
from baton.engines.builtin.sampling.noise import noise_key
from baton.engines.builtin.sampling.sampler import LogprobTable, is_greedy, read_logprobs, sample

_NO_TOKEN = Failure(
    "internal",
    "the logits are NaN or all -inf: the model overflows its dtype, or a processor bad_words all",
)


@dataclass(frozen=True)
class LaunchedStep:
    download: Download
    logprob_rows: dict[int, int]
    failures: dict[int, Failure]

    def wait(self) -> list[SampledToken]:
        token_ids, usable, *tables = self.download.wait()
        logprobs = read_logprobs(self.logprob_rows, *tables) if tables else {}
        return [
            SampledToken(
                token_id,
                logprobs.get(row),
                self.failures.get(row, None if usable[row] else _NO_TOKEN),
            )
            for row, token_id in enumerate(token_ids)
        ]


class ModelRunner:
    def __init__(
        self, decoder: Decoder, cache: torch.Tensor, graphs: DecodeGraphs | None = None
    ) -> None:
        self._decoder = decoder
        self._cache = cache
        self._graphs = graphs
        self._device = decoder.device
        self._last_drawn = torch.empty(0, dtype=torch.int64, device=self._device)

    @torch.inference_mode()
    def launch(self, step: Step) -> LaunchedStep:
        for source, target in step.copies:
            self._cache[target].copy_(self._cache[source])
        if not self._cache.is_cuda:
            self._wipe_new_blocks(step.chunks)
        hidden = self._forward(step.chunks)
        draws, rows, row = [], [], -1
        for chunk in step.chunks:
            row += chunk.end - chunk.start
            for sequence in chunk.draws:
                draws.append(Draw(sequence, chunk.end))
                rows.append(row)
        if not draws:
            nothing = self._last_drawn[:0]
            return LaunchedStep(Download(self._device, nothing, nothing), {}, {})
        logits = self._decoder.weights.head(hidden[upload(rows, np.int64, self._device)])
        return self._draw(logits, draws)

    def _wipe_new_blocks(self, chunks: list[Chunk]) -> None:
        """Plain attention multiplies the rest of a block by zero, which an old NaN survives."""
        size = self._cache.shape[4]
        for chunk in chunks:
            index, filled = divmod(chunk.end, size)
            if filled and chunk.start <= index * size:
                self._cache[chunk.sequence.blocks[index]].zero_()

    def _forward(self, chunks: list[Chunk]) -> torch.Tensor:
        spans = [
            # A fed token is not known here yet: `_feed` puts it in on the device.
            Span(
                each.sequence.token_ids[each.start : each.end] or [0],
                each.start,
                each.sequence.blocks,
            )
            for each in chunks
        ]
        graphs, images = self._graphs, self._image_rows(chunks)
        plain_decode = len(spans[-1].token_ids) == 1 and images is None
        if graphs is not None and len(spans) <= graphs.largest and plain_decode:
            return graphs.replay(self._feed(graphs.load(spans), chunks))
        batch = Batch.of(spans, self._cache.shape[4], self._device)
        return self._decoder.hidden_states(self._feed(batch, chunks), self._cache, images)

    def _image_rows(self, chunks: list[Chunk]) -> ImageRows | None:
        indices: list[int] = []
        pieces, offset = [], 0
        for sequence, start, end, _, _ in chunks:
            group = sequence.group
            if start < group.images_end:
                for (_, _, positions), rows in zip(group.images, group.embeddings, strict=True):
                    first, last = bisect_left(positions, start), bisect_left(positions, end)
                    indices += (offset + each - start for each in positions[first:last])
                    pieces.append(rows[first:last])
            offset += end - start
        if not indices:
            return None
        embeddings = torch.cat(pieces)
        if self._cache.is_cuda:
            embeddings = embeddings.pin_memory().to(self._device, non_blocking=True)
        return ImageRows(upload(indices, np.int64, self._device), embeddings)

    def _feed(self, batch: Batch, chunks: list[Chunk]) -> Batch:
        fed = [(row, each.fed_from) for row, each in enumerate(chunks) if each.fed_from is not None]
        if fed:
            targets, sources = upload(list(zip(*fed, strict=True)), np.int64, self._device)
            batch.token_ids.index_copy_(0, targets, self._last_drawn[sources].int())
        return batch

    def _draw(self, logits: torch.Tensor, draws: list[Draw]) -> LaunchedStep:
        settings = [draw.sequence.group.request.sampling for draw in draws]
        keys = [
            None if is_greedy(each) else noise_key(sequence.group.seed, sequence.choice, position)
            for each, (sequence, position) in zip(settings, draws, strict=True)
        ]
        logprobs = LogprobTable.of(logits, settings)
        logits, failures = steer(logits, draws)
        self._last_drawn = sample(logits, settings, keys)
        tables = () if logprobs is None else logprobs.lookup(self._last_drawn)
        usable = logits.gather(1, self._last_drawn[:, None])[:, 0] > -torch.inf  # NaN is not
        download = Download(self._device, self._last_drawn, usable, *tables)
        return LaunchedStep(download, {} if logprobs is None else logprobs.rows, failures)
