"""Edits to the logits before sampling: biases, penalties, users' processors, then forbidden tokens.

Each edit follows from the request and its tokens alone, so none has state to hand over.
"""

import logging
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from baton.contract import Failure, Sampling
from baton.engines.builtin.core import Sequence
from baton.engines.builtin.executor.staging import upload
from baton.engines.builtin.sampling.state import NO_TOKENS, SamplingState, TokenIds

logger = logging.getLogger(__name__)

_MAX_SHORT_BIAS = 4096  # tokens
_NOTHING_ALLOWED = Failure(
    "invalid_request", "the guide, allowed_token_ids and the banned words leave no next token"
)


class SampleRow(NamedTuple):
    """Whose row of logits this is."""

    sequence: Sequence
    position: int  # of the token to sample, counted from the start of the prompt
    # Where the sequence's last token is in the last step's samples, if the host lacks it so far.
    pending_row: int | None = None
    draft_ids: tuple[int, ...] = ()  # those between the sequence's tokens and this one


def needs_output_ids(sequence: Sequence) -> bool:
    group = sequence.group
    return (
        group.guided
        or bool(sequence.processors)
        or group.sampling_state.bad_words.max_prefix_len > 0
    )


def process_logits(
    logits: torch.Tensor, rows: list[SampleRow], last_sampled: torch.Tensor
) -> tuple[torch.Tensor, dict[int, Failure]]:
    """The edited logits, and the failure of each row that has one. It may overwrite `logits`."""
    edited = {index: row for index, row in enumerate(rows) if _has_edits(row)}
    failures: dict[int, Failure] = {}
    if edited:
        logits = logits.float()
        _apply_biases(logits, edited)
        _apply_penalties(logits, rows, last_sampled)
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
        or _has_penalty(sampling)
        or sampling.allowed_token_ids is not None
        or bool(sampling.logit_bias or sampling.banned_sequences or len(_premature_stops(row)))
    )


def _apply_biases(logits: torch.Tensor, rows: dict[int, SampleRow]) -> None:
    """Short lists share one upload. A long one goes up alone, but only once for all of its rows.

    No logit is added to twice, so the order in which the device adds does not show.
    """
    vocab_size, device = logits.shape[1], logits.device
    indices, values = [], []
    long_lists: defaultdict[SamplingState, list[int]] = defaultdict(list)
    for index, row in rows.items():
        state = row.sequence.group.sampling_state
        if len(state.biases) > _MAX_SHORT_BIAS:
            long_lists[state].append(index)
        elif len(state.biases):
            indices.append(index * vocab_size + state.biased_ids)
            values.append(state.biases)
    if indices:
        flat_indices = upload(np.concatenate(indices), np.int64, device)
        logits.view(-1).index_add_(
            0, flat_indices, upload(np.concatenate(values), np.float32, device)
        )
    for state, own_rows in long_lists.items():
        token_ids = upload(state.biased_ids, np.int64, device)
        biases = upload(state.biases, np.float32, device)
        for index in own_rows:
            logits[index].index_add_(0, token_ids, biases)


def _apply_penalties(
    logits: torch.Tensor, rows: list[SampleRow], last_sampled: torch.Tensor
) -> None:
    """Repetition counts the prompt too. Presence and frequency count the output alone.

    The tokens are counted on the device, so that the last one need not have reached the host. A
    token that occurs several times is written as often, with the same value.
    """
    params = [row.sequence.group.request.sampling for row in rows]
    if not any(map(_has_penalty, params)):
        return
    flat, vocab_size = logits.view(-1), logits.shape[1]
    in_prompt, in_output = _penalized_indices(rows, vocab_size, last_sampled)
    table = [(p.repetition_penalty, p.presence_penalty, p.frequency_penalty) for p in params]
    repetition, presence, frequency = upload(table, np.float32, logits.device).unbind(1)
    if any(sampling.repetition_penalty != 1 for sampling in params):
        seen = torch.cat((in_prompt, in_output))
        values, factors = flat[seen], repetition[seen // vocab_size]
        flat.index_copy_(0, seen, torch.where(values > 0, values / factors, values * factors))
    if any(sampling.presence_penalty or sampling.frequency_penalty for sampling in params):
        counts = torch.zeros_like(flat).index_add_(0, in_output, flat.new_ones(len(in_output)))
        owners = in_output // vocab_size
        penalties = presence[owners] + frequency[owners] * counts[in_output]
        flat.index_copy_(0, in_output, flat[in_output] - penalties)


def _penalized_indices(
    rows: list[SampleRow], vocab_size: int, last_sampled: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Where the tokens of the prompts, and those of the outputs, are in the flattened logits."""
    prompts, outputs, pending = [NO_TOKENS], [NO_TOKENS], []
    for index, (sequence, _, pending_row, draft_ids) in enumerate(rows):
        group, offset = sequence.group, index * vocab_size
        if _has_penalty(group.request.sampling):
            outputs.append(offset + np.array([*sequence.output_ids, *draft_ids], np.int64))
            if pending_row is not None:
                pending.append((offset, pending_row))
        if group.request.sampling.repetition_penalty != 1:
            prompts.append(offset + group.sampling_state.unique_prompt_ids)
    device = last_sampled.device
    in_output = upload(np.concatenate(outputs), np.int64, device)
    if pending:
        offsets, pending_rows = upload(pending, np.int64, device).unbind(1)
        in_output = torch.cat((in_output, offsets + last_sampled[pending_rows]))
    return upload(np.concatenate(prompts), np.int64, device), in_output


def _apply_processors(logits: torch.Tensor, rows: dict[int, SampleRow]) -> dict[int, Failure]:
    failures = {}
    for index, (sequence, *_) in rows.items():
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
            banned = np.concatenate((_bad_word_endings(row), _premature_stops(row)))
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
        mask = (sequence.mask, *sequence.draft_masks)[len(row.draft_ids)]
        assert mask is not None
        bits = np.frombuffer(mask, np.uint8)
        allowed = np.unpackbits(bits, count=vocab_size).view(np.bool_)
    else:
        allowed = np.ones(vocab_size, np.bool_)
    if group.request.sampling.allowed_token_ids is not None:
        allowed &= group.sampling_state.allowed_mask(vocab_size)
    allowed[_bad_word_endings(row)] = False
    without_stops = allowed.copy()
    without_stops[_premature_stops(row)] = False
    # If the guide allows nothing but the end, that outranks min_tokens.
    return without_stops if without_stops.any() else allowed


def _bad_word_endings(row: SampleRow) -> TokenIds:
    group, token_ids = row.sequence.group, row.sequence.token_ids
    if row.draft_ids:
        token_ids = [*token_ids, *row.draft_ids]
    return group.sampling_state.bad_words.after(token_ids, group.output_start)


def _premature_stops(row: SampleRow) -> TokenIds:
    group = row.sequence.group
    too_early = row.position - group.prompt_len < group.request.stopping.min_tokens
    return group.sampling_state.stop_token_ids if too_early else NO_TOKENS
