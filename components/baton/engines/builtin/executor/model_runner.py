"""Runs a step on the device. Nothing here waits for the device until the output is asked for."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from baton.contract import Failure
from baton.engines.builtin.core import (
    ModelOutput,
    SampledToken,
    ScheduledSequence,
    SchedulerOutput,
    Sequence,
)
from baton.engines.builtin.executor.batch import Batch, BatchBuilder
from baton.engines.builtin.executor.cuda_graphs import StepGraphs
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.executor.padding import padded_size
from baton.engines.builtin.executor.prompt_logprobs import (
    PendingScores,
    score_prompts,
    scored_states,
)
from baton.engines.builtin.executor.staging import Download, upload
from baton.engines.builtin.models.model import ImageEmbeddings, Model
from baton.engines.builtin.sampling.logits_processing import SampleRow, process_logits
from baton.engines.builtin.sampling.logprobs import LogprobTable, read_logprobs
from baton.engines.builtin.sampling.noise import noise_key
from baton.engines.builtin.sampling.sampler import is_greedy, sample

_NO_TOKEN = Failure(
    "internal",
    "the logits are NaN or all -inf: the model overflows its dtype, or a processor bans all",
)


@dataclass(frozen=True)
class _PendingOutput:
    download: Download
    seq_ids: list[int]  # for each sampled row
    logprob_rows: dict[int, int]
    failures: dict[int, Failure]
    scores: PendingScores | None

    def wait(self) -> ModelOutput:
        token_ids, usable, *tables = self.download.wait()
        logprobs = read_logprobs(self.logprob_rows, *tables) if tables else {}
        output = {} if self.scores is None else self.scores.wait()
        for row, seq_id in enumerate(self.seq_ids):
            failure = self.failures.get(row, None if usable[row] else _NO_TOKEN)
            token = SampledToken(token_ids[row], logprobs.get(row), failure)
            output.setdefault(seq_id, []).append(token)
        return output


class ModelRunner:
    def __init__(self, model: Model, cache: KVCache, graphs: StepGraphs | None = None) -> None:
        # Rank 0 calls it with each step and its number of image rows, for the others to `follow`.
        self.announce: Callable[[SchedulerOutput, int], None] | None = None
        self._model = model
        self._cache = cache
        self._graphs = graphs
        self._device = model.device
        # The tokens of the last step that sampled any, on the device, and each sequence's row.
        self._last_sampled = torch.empty(0, dtype=torch.int64, device=self._device)
        self._last_rows: dict[int, int] = {}

    @torch.inference_mode()
    def execute(self, step: SchedulerOutput, sequences: Mapping[int, Sequence]) -> _PendingOutput:
        images = self._image_embeddings(step, sequences)
        if self.announce is not None:
            self.announce(step, 0 if images is None else len(images.token_indices))
        rows = []
        for scheduled in step.sequences:
            pending_row = self._last_rows[scheduled.seq_id] if scheduled.input_pending else None
            for from_end in reversed(range(scheduled.num_logits)):
                position = scheduled.end - from_end
                draft_ids = tuple(scheduled.draft_ids[: scheduled.num_drafts - from_end])
                for seq_id in (scheduled.seq_id, *scheduled.child_ids):
                    rows.append(SampleRow(sequences[seq_id], position, pending_row, draft_ids))
        hidden_states, all_states = self._hidden_states(step, images)
        scores = None
        if all_states is not None:
            scores = score_prompts(self._model.lm_head, all_states, step, sequences)
        if not rows:
            nothing = self._last_sampled[:0]
            return _PendingOutput(Download(self._device, nothing, nothing), [], {}, {}, scores)
        return self._sample(self._model.lm_head(hidden_states), rows, scores)

    @torch.inference_mode()
    def follow(self, step: SchedulerOutput, num_image_rows: int) -> None:
        """Take part in each collective of rank 0's `execute`."""
        model, images = self._model, None
        if num_image_rows:
            indices = torch.empty(num_image_rows, dtype=torch.int64, device=self._device)
            images = ImageEmbeddings(indices, model.new_states(num_image_rows)[0])
        hidden_states, all_states = self._hidden_states(step, images)
        if all_states is not None:
            for states in scored_states(all_states, step):
                model.lm_head(states)
        if any(scheduled.num_logits for scheduled in step.sequences):
            model.lm_head(hidden_states)

    def forward(
        self,
        step: SchedulerOutput,
        images: ImageEmbeddings | None = None,
        token_indices: list[int] | None = None,
    ) -> torch.Tensor:
        """Write the step's KV cache, and return the hidden states of those tokens, or of all."""
        blocks, scheduled, graphs = self._cache.blocks, _drafts_as_decodes(step), self._graphs
        for source, target in step.blocks_to_copy:
            blocks[target].copy_(blocks[source])
        builder = BatchBuilder(scheduled, self._cache.spec.block_size, self._model.backend.exact)
        wanted = range(builder.shape.num_tokens) if token_indices is None else token_indices
        if graphs is not None and images is None and (loaded := graphs.load(builder)):
            self._fill_pending_inputs(loaded, scheduled)
            return graphs.replay(loaded, upload(wanted, np.int64, self._device))
        shape = builder.shape
        if self._device.type == "cuda":
            shape = shape._replace(num_tokens=padded_size(shape.num_tokens))
        batch = builder.upload(shape, self._device)
        self._fill_pending_inputs(batch, scheduled)
        if token_indices is None:  # copies would take more memory than the warm-up measured
            return self._model(batch, self._cache, images)[: len(wanted)]
        states = self._model.fill_cache(batch, self._cache, images)
        indices = upload(wanted, np.int64, self._device)
        return self._model.finish(*(each.index_select(0, indices) for each in states))

    def _hidden_states(
        self, step: SchedulerOutput, images: ImageEmbeddings | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A row for each token to sample, and every token's if the step scores a prompt."""
        for tensor in images or ():  # only rank 0 has the vision tower
            self._model.ranks.broadcast(tensor)
        token_indices, end = [], 0
        for scheduled in step.sequences:
            end += len(scheduled.token_ids)
            for index in range(end - scheduled.num_logits, end):
                token_indices += [index] * (1 + len(scheduled.child_ids))
        if not any(scheduled.scored_ids for scheduled in step.sequences):
            return self.forward(step, images, token_indices or [0]), None  # kernels need a row
        all_states = self.forward(step, images)
        return all_states[upload(token_indices, np.int64, self._device)], all_states

    def _fill_pending_inputs(self, batch: Batch, sequences: list[ScheduledSequence]) -> None:
        """Copy the previous step's tokens on the device, so that the host need not wait."""
        targets = [row for row, scheduled in enumerate(sequences) if scheduled.input_pending]
        if not targets:
            return
        if self._model.ranks.rank == 0:
            sources = [self._last_rows[sequences[row].seq_id] for row in targets]
            target_rows, source_rows = upload([targets, sources], np.int64, self._device)
            batch.token_ids.index_copy_(0, target_rows, self._last_sampled[source_rows].int())
        self._model.ranks.broadcast(batch.token_ids)

    def _image_embeddings(
        self, step: SchedulerOutput, sequences: Mapping[int, Sequence]
    ) -> ImageEmbeddings | None:
        indices: list[int] = []
        pieces, offset = [], 0
        for scheduled in step.sequences:
            group, start = sequences[scheduled.seq_id].group, scheduled.start
            if start < group.images_end:
                for image, embeddings in zip(group.images, group.embeddings, strict=True):
                    first = bisect_left(image.positions, start)
                    last = bisect_left(image.positions, scheduled.end)
                    indices += (offset + at - start for at in image.positions[first:last])
                    pieces.append(embeddings[first:last])
            offset += len(scheduled.token_ids)
        if not indices:
            return None
        joined = torch.cat(pieces)
        if self._device.type == "cuda":
            joined = joined.pin_memory().to(self._device, non_blocking=True)
        return ImageEmbeddings(upload(indices, np.int64, self._device), joined)

    def _sample(
        self, logits: torch.Tensor, rows: list[SampleRow], scores: PendingScores | None
    ) -> _PendingOutput:
        params = [row.sequence.group.request.sampling for row in rows]
        keys = [
            None if is_greedy(sampling) else noise_key(seq.group.seed, seq.choice, position)
            for sampling, (seq, position, *_) in zip(params, rows, strict=True)
        ]
        logprobs = LogprobTable.of(logits, params)
        logits, failures = process_logits(logits, rows, self._last_sampled)
        sampled = sample(logits, params, keys)
        seq_ids = [row.sequence.seq_id for row in rows]
        self._last_sampled = sampled
        self._last_rows = {seq_id: row for row, seq_id in enumerate(seq_ids)}
        tables = () if logprobs is None else logprobs.lookup(sampled)
        usable = logits.gather(1, sampled[:, None])[:, 0] > -torch.inf  # false for NaN too
        download = Download(self._device, sampled, usable, *tables)
        return _PendingOutput(
            download, seq_ids, {} if logprobs is None else logprobs.rows, failures, scores
        )


def _drafts_as_decodes(step: SchedulerOutput) -> list[ScheduledSequence]:
    """The decodes' kernel spreads a long context over the GPU, however many sequences there are.

    Each sees the drafts before it, since a layer writes all of a step's keys before it attends.
    """
    spans = []
    for scheduled in step.sequences:
        if not scheduled.num_drafts:
            spans.append(scheduled)
            continue
        for position, token_id in enumerate(scheduled.token_ids, scheduled.start):
            spans.append(
                ScheduledSequence(scheduled.seq_id, [token_id], position, scheduled.block_table)
            )
    return spans
