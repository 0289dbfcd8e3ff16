"""Edits to the logits before a draw: penalties, users' processors, then what is forbidden.

Each edit follows from the request and its tokens alone, so none has state to hand over.
"""

import logging
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from baton.contract import Failure, Sampling
from baton.engines.builtin.core.sequence import Sequence
from baton.engines.builtin.executor.staging import upload
from baton.engines.builtin.sampling.bad_words import NO_TOKENS

logger = logging.getLogger(__name__)

_NOTHING_ALLOWED = Failure(
    "invalid_request", "the guide, allowed_token_ids and the banned words leave no next token"
)


class Draw(NamedTuple):
    sequence: Sequence
    position: int  # of the token to draw, counted from the start of the prompt


def reads_history(sequence: Sequence) -> bool:
    sampling = sequence.group.request.sampling
    return (
        _has_penalty(sampling)
        or sequence.group.guided
        or bool(sequence.processors)
        or sequence.group.bad_words.longest_start > 0
    )


def steer(logits: torch.Tensor, draws: list[Draw]) -> tuple[torch.Tensor, dict[int, Failure]]:
    """The edited logits, and why for each row that cannot be drawn. May overwrite `logits`."""
    steered = {row: draw for row, draw in enumerate(draws) if _is_steered(draw)}
    failures: dict[int, Failure] = {}
    if steered:
        logits = logits.float()
        _penalize(logits, steered)
        failures = _run_processors(logits, steered) | _forbid(logits, steered)
    return logits, failures


def _has_penalty(sampling: Sampling) -> bool:
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


def _is_steered(draw: Draw) -> bool:
    group = draw.sequence.group
    sampling = group.request.sampling
    return (
        group.reads_history
        or sampling.allowed_token_ids is not None
        or bool(sampling.banned_sequences or len(_premature_stops(draw)))
    )


def _penalize(logits: torch.Tensor, draws: dict[int, Draw]) -> None:
    """Repetition counts the prompt too; presence and frequency count the answer alone."""
    repeated, factors, answered, costs = [], [], [], []
    for row, (sequence, _) in draws.items():
        sampling, first = sequence.group.request.sampling, row * logits.shape[1]
        if not _has_penalty(sampling):
            continue
        token_ids, counts = np.unique(np.array(sequence.output_ids, np.int64), return_counts=True)
        answered.append(first + token_ids)
        costs.append(sampling.presence_penalty + sampling.frequency_penalty * counts)
        if sampling.repetition_penalty != 1:
            repeated.append(first + np.concatenate((sequence.group.prompt_vocabulary, token_ids)))
            factors.append(np.full(len(repeated[-1]), sampling.repetition_penalty, np.float32))
    flat, device = logits.view(-1), logits.device
    if repeated:  # a token in both prompt and answer is written twice, with the same value
        index = upload(np.concatenate(repeated), np.int64, device)
        values, factor = flat[index], upload(np.concatenate(factors), np.float32, device)
        flat.index_copy_(0, index, torch.where(values > 0, values / factor, values * factor))
    if any(map(len, answered)):
        index = upload(np.concatenate(answered), np.int64, device)
        flat.index_add_(0, index, upload(-np.concatenate(costs), np.float32, device))


def _run_processors(logits: torch.Tensor, draws: dict[int, Draw]) -> dict[int, Failure]:
    failures = {}
    for row, (sequence, _) in draws.items():
        request = sequence.group.request
        try:
            for processor in sequence.processors:
                processor(sequence.group.client_prompt, sequence.output_ids, logits[row])
        except Exception as error:  # a user's code can raise anything
            logger.exception("A logits processor failed on request %s", request.request_id)
            failures[row] = Failure("internal", f"a logits processor failed: {error!r}")
    return failures


def _forbid(logits: torch.Tensor, draws: dict[int, Draw]) -> dict[int, Failure]:
    vocab_size, device = logits.shape[1], logits.device
    failures, masks, places = {}, {}, []
    for row, draw in draws.items():
        group = draw.sequence.group
        if not group.guided and group.request.sampling.allowed_token_ids is None:
            banned = np.concatenate((_banned_now(draw.sequence), _premature_stops(draw)))
            if len(banned) < vocab_size:
                places.append(row * vocab_size + banned)
                continue
        allowed = _allowed(draw, vocab_size)
        if allowed.any():
            masks[row] = ~allowed
        else:
            failures[row] = _NOTHING_ALLOWED
    if any(map(len, places)):
        index = upload(np.concatenate(places), np.int64, device)
        logits.view(-1).index_fill_(0, index, -torch.inf)
    if masks:
        rows = upload(list(masks), np.int64, device)
        forbidden = upload(list(masks.values()), np.bool_, device)
        logits.index_copy_(0, rows, logits[rows].masked_fill_(forbidden, -torch.inf))
    return failures


def _allowed(draw: Draw, vocab_size: int) -> npt.NDArray[np.bool_]:
    sequence, group = draw.sequence, draw.sequence.group
    if group.guided:
        assert sequence.mask is not None
        bits = np.frombuffer(sequence.mask, np.uint8)
        allowed = np.unpackbits(bits, count=vocab_size).view(np.bool_)
    else:
        allowed = np.ones(vocab_size, np.bool_)
    if (listed := group.request.sampling.allowed_token_ids) is not None:
        if group.allowed_mask is None:
            group.allowed_mask = np.zeros(vocab_size, np.bool_)
            group.allowed_mask[list(listed)] = True
        allowed &= group.allowed_mask
    allowed[_banned_now(sequence)] = False
    unstopped = allowed.copy()
    unstopped[_premature_stops(draw)] = False
    # Where a guide can only end, it outranks min_tokens.
    return unstopped if unstopped.any() else allowed


def _banned_now(sequence: Sequence) -> npt.NDArray[np.int64]:
    return sequence.group.bad_words.after(sequence.token_ids, sequence.group.answer_start)


def _premature_stops(draw: Draw) -> npt.NDArray[np.int64]:
    group = draw.sequence.group
    too_early = draw.position - group.prompt_len < group.request.stopping.min_tokens
    return group.stop_tokens if too_early else NO_TOKENS
