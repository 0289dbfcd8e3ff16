"""Edits to the logits before sampling: penalties, users' processors, then forbidden tokens.

Each edit follows from the request and its tokens alone, so none has state to hand over.
"""

import logging
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from baton.contract import Failure, Sampling
from baton.engines.builtin.core import Sequence
from baton.engines.builtin.executor.staging import upload
from baton.engines.builtin.sampling.state import NO_TOKENS, TokenIds

logger = logging.getLogger(__name__)

_NOTHING_ALLOWED = Failure(
    "invalid_request", "the guide, allowed_token_ids and the banned words leave no next token"
)


class SampleRow(NamedTuple):
    """Whose row of logits this is."""

    sequence: Sequence
    position: int  # of the token to sample, counted from the start of the prompt


def needs_output_ids(sequence: Sequence) -> bool:
    group = sequence.group
    return (
        _has_penalty(group.request.sampling)
        or group.guided
        or bool(sequence.processors)
        or group.sampling_state.bad_words.max_prefix_len > 0
    )


def process_logits(
    logits: torch.Tensor, rows: list[SampleRow]
) -> tuple[torch.Tensor, dict[int, Failure]]:
    """The edited logits, and the failure of each row that has one. It may overwrite `logits`."""
    edited = {index: row for index, row in enumerate(rows) if _has_edits(row)}
    failures: dict[int, Failure] = {}
    if edited:
        logits = logits.float()
        _apply_penalties(logits, edited)
        failures = _apply_processors(logits, edited) | _mask_forbidden(logits, edited)
    return logits, failures


def _has_penalty(sampling: Sampling) -> bool:
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


def _has_edits(row: SampleRow) -> bool:
    group = row.sequence.group
    sampling = group.request.sampling
    return (
        group.needs_output_ids
        or sampling.allowed_token_ids is not None
        or bool(sampling.banned_sequences or len(_premature_stops(row)))
    )


def _apply_penalties(logits: torch.Tensor, rows: dict[int, SampleRow]) -> None:
    """Repetition counts the prompt too. Presence and frequency count the output alone."""
    repeated, factors, generated, penalties = [], [], [], []
    for index, (sequence, _) in rows.items():
        sampling, offset = sequence.group.request.sampling, index * logits.shape[1]
        if not _has_penalty(sampling):
            continue
        token_ids, counts = np.unique(np.array(sequence.output_ids, np.int64), return_counts=True)
        generated.append(offset + token_ids)
        penalties.append(sampling.presence_penalty + sampling.frequency_penalty * counts)
        if sampling.repetition_penalty != 1:
            prompt_ids = sequence.group.sampling_state.unique_prompt_ids
            repeated.append(offset + np.concatenate((prompt_ids, token_ids)))
            factors.append(np.full(len(repeated[-1]), sampling.repetition_penalty, np.float32))
    flat, device = logits.view(-1), logits.device
    if repeated:  # a token in both the prompt and the output is written twice, with the same value
        indices = upload(np.concatenate(repeated), np.int64, device)
        values, factor = flat[indices], upload(np.concatenate(factors), np.float32, device)
        flat.index_copy_(0, indices, torch.where(values > 0, values / factor, values * factor))
    if any(map(len, generated)):
        indices = upload(np.concatenate(generated), np.int64, device)
        flat.index_add_(0, indices, upload(-np.concatenate(penalties), np.float32, device))


def _apply_processors(logits: torch.Tensor, rows: dict[int, SampleRow]) -> dict[int, Failure]:
    failures = {}
    for index, (sequence, _) in rows.items():
        group = sequence.group
        try:
            for processor in sequence.processors:
                processor(group.sampling_state.prompt_ids, sequence.output_ids, logits[index])
        except Exception as error:  # a user's code can raise anything
            logger.exception("A logits processor failed on request %s", group.request.request_id)
            failures[index] = Failure("internal", f"a logits processor failed: {error!r}")
    return failures


def _mask_forbidden(logits: torch.Tensor, rows: dict[int, SampleRow]) -> dict[int, Failure]:
    """A row with few forbidden tokens gets a list of them, and any other a whole mask."""
    vocab_size, device = logits.shape[1], logits.device
    failures, masks, listed = {}, {}, []
    for index, row in rows.items():
        group = row.sequence.group
        if not group.guided and group.request.sampling.allowed_token_ids is None:
            banned = np.concatenate((_bad_word_endings(row.sequence), _premature_stops(row)))
            if len(banned) < vocab_size:
                listed.append(index * vocab_size + banned)
                continue
        allowed = _allowed_mask(row, vocab_size)
        if allowed.any():
            masks[index] = ~allowed
        else:
            failures[index] = _NOTHING_ALLOWED
    if any(map(len, listed)):
        indices = upload(np.concatenate(listed), np.int64, device)
        logits.view(-1).index_fill_(0, indices, -torch.inf)
    if masks:
        indices = upload(list(masks), np.int64, device)
        forbidden = upload(list(masks.values()), np.bool_, device)
        logits.index_copy_(0, indices, logits[indices].masked_fill_(forbidden, -torch.inf))
    return failures


def _allowed_mask(row: SampleRow, vocab_size: int) -> npt.NDArray[np.bool_]:
    sequence, group = row.sequence, row.sequence.group
    if group.guided:
        assert sequence.mask is not None
        bits = np.frombuffer(sequence.mask, np.uint8)
        allowed = np.unpackbits(bits, count=vocab_size).view(np.bool_)
    else:
        allowed = np.ones(vocab_size, np.bool_)
    if group.request.sampling.allowed_token_ids is not None:
        allowed &= group.sampling_state.allowed_mask(vocab_size)
    allowed[_bad_word_endings(sequence)] = False
    without_stops = allowed.copy()
    without_stops[_premature_stops(row)] = False
    # If the guide allows nothing but the end, that outranks min_tokens.
    return without_stops if without_stops.any() else allowed


def _bad_word_endings(sequence: Sequence) -> TokenIds:
    group = sequence.group
    return group.sampling_state.bad_words.after(sequence.token_ids, group.output_start)


def _premature_stops(row: SampleRow) -> TokenIds:
    group = row.sequence.group
    too_early = row.position - group.prompt_len < group.request.stopping.min_tokens
    return group.sampling_state.stop_token_ids if too_early else NO_TOKENS
