"""Scores the prompt tokens of a step, from the hidden states that the step computes anyway."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from baton.contract import Failure, Logprobs
from baton.contract.limits import MAX_CHOICES
from baton.engines.builtin.core import ModelOutput, SampledToken, SchedulerOutput, Sequence
from baton.engines.builtin.executor.staging import Download, upload
from baton.engines.builtin.layers.linear import Linear
from baton.engines.builtin.sampling.logprobs import log_softmax, token_ranks, top_tokens

# A step may sample this many rows too, so the memory for their logits is already set aside.
MAX_SCORED_ROWS = MAX_CHOICES

_NO_SCORE = Failure("internal", "the prompt's logits are NaN: the model overflows its dtype")


@dataclass(frozen=True)
class PendingScores:
    download: Download
    rows: list[tuple[int, int, int]]  # (sequence id, token id, how many alternatives)

    def wait(self) -> ModelOutput:
        output: ModelOutput = {}
        for (seq_id, token_id, count), value, rank, top_ids, top_values in zip(
            self.rows, *self.download.wait(), strict=True
        ):
            top = tuple(zip(top_ids[:count], top_values[:count], strict=True))
            failure = _NO_SCORE if math.isnan(value) else None
            token = SampledToken(token_id, Logprobs(value, top, rank), failure)
            output.setdefault(seq_id, []).append(token)
        return output


def score_prompts(
    lm_head: Linear,
    hidden_states: torch.Tensor,
    step: SchedulerOutput,
    sequences: Mapping[int, Sequence],
) -> PendingScores:
    """Launch the work for the step's `scored_ids`, of which it has some."""
    rows: list[tuple[int, int, int]] = []
    for scheduled in step.sequences:
        if scheduled.scored_ids:
            count = sequences[scheduled.seq_id].group.request.sampling.prompt_logprobs or 0
            rows += ((scheduled.seq_id, token_id, count) for token_id in scheduled.scored_ids)
    _, token_ids, counts = zip(*rows, strict=True)
    device, num_top = hidden_states.device, max(counts)
    pieces = [
        _score(lm_head(states), targets, num_top)
        for states, targets in zip(
            scored_states(hidden_states, step),
            torch.split(upload(token_ids, np.int64, device), MAX_SCORED_ROWS),
            strict=True,
        )
    ]
    return PendingScores(Download(device, *map(torch.cat, zip(*pieces, strict=True))), rows)


def scored_states(hidden_states: torch.Tensor, step: SchedulerOutput) -> Iterator[torch.Tensor]:
    """The rows that come before the step's `scored_ids`, a piece at a time."""
    token_indices: list[int] = []
    offset = 0
    for scheduled in step.sequences:
        token_indices += range(offset, offset + len(scheduled.scored_ids))
        offset += len(scheduled.token_ids)
    all_indices = upload(token_indices, np.int64, hidden_states.device)
    for indices in torch.split(all_indices, MAX_SCORED_ROWS):
        yield hidden_states[indices]


def _score(logits: torch.Tensor, token_ids: torch.Tensor, num_top: int) -> tuple[torch.Tensor, ...]:
    """No result shares memory with the logprobs, so those are freed before the next rows."""
    logprobs = log_softmax(logits)
    chosen = logprobs.gather(1, token_ids[:, None])[:, 0]
    return chosen, token_ranks(logprobs, token_ids), *top_tokens(logprobs, num_top)
