"""Edits to the logits before a draw: penalties, users' processors, then what is forbidden.

Each edit follows from the request and its tokens alone, so none has state to hand over.
"""

import logging
from collections import Counter
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from baton.contract import Failure, Sampling
from baton.engines.builtin.job import Sequence
from baton.engines.builtin.sampling.grammar import GuideError
from baton.engines.builtin.staging import upload

logger = logging.getLogger(__name__)


class Draw(NamedTuple):
    sequence: Sequence
    position: int  # of the token to draw, counted from the start of the prompt


def reads_history(sequence: Sequence) -> bool:
    sampling = sequence.job.request.sampling
    return (
        _has_penalty(sampling)
        or sequence.grammar is not None
        or bool(sequence.processors)
        or any(len(banned) > 1 for banned in sampling.banned_sequences)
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
    job = draw.sequence.job
    sampling = job.request.sampling
    return (
        job.reads_history
        or sampling.allowed_token_ids is not None
        or bool(sampling.banned_sequences or _premature_stops(draw))
    )


def _penalize(logits: torch.Tensor, draws: dict[int, Draw]) -> None:
    """Repetition counts the prompt too; presence and frequency count the answer alone."""
    places: list[int] = []
    amounts: list[tuple[float, float]] = []
    for row, (sequence, _) in draws.items():
        sampling = sequence.job.request.sampling
        if not _has_penalty(sampling):
            continue
        factor, first = sampling.repetition_penalty, row * logits.shape[1]
        counts = Counter(sequence.output_ids)
        places += [first + token_id for token_id in counts]
        amounts += [
            (factor, sampling.presence_penalty + sampling.frequency_penalty * count)
            for count in counts.values()
        ]
        if factor != 1:
            only_in_prompt = sequence.job.prompt_token_set.difference(counts)
            places += [first + token_id for token_id in only_in_prompt]
            amounts += [(factor, 0.0)] * len(only_in_prompt)
    if places:
        index = upload(places, np.int64, logits.device)
        factors, costs = upload(amounts, np.float32, logits.device).unbind(1)
        values = logits.view(-1)[index]
        scaled = torch.where(values > 0, values / factors, values * factors)
        logits.view(-1).index_copy_(0, index, scaled - costs)


def _run_processors(logits: torch.Tensor, draws: dict[int, Draw]) -> dict[int, Failure]:
    failures = {}
    for row, (sequence, _) in draws.items():
        request = sequence.job.request
        try:
            for processor in sequence.processors:
                processor(sequence.job.client_prompt, sequence.output_ids, logits[row])
        except Exception as error:  # a user's code can raise anything
            logger.exception("A logits processor failed on request %s", request.request_id)
            failures[row] = Failure("internal", f"a logits processor failed: {error!r}")
    return failures


def _forbid(logits: torch.Tensor, draws: dict[int, Draw]) -> dict[int, Failure]:
    vocab_size, device = logits.shape[1], logits.device
    failures, masks = {}, {}
    places: list[int] = []
    for row, draw in draws.items():
        sequence = draw.sequence
        if sequence.grammar is None and sequence.job.request.sampling.allowed_token_ids is None:
            banned = _banned_now(sequence) + _premature_stops(draw)
            if len(banned) < vocab_size:
                places += [row * vocab_size + token_id for token_id in banned]
                continue
        try:
            masks[row] = ~_allowed(draw, vocab_size)
        except GuideError as error:
            failures[row] = Failure("invalid_request", str(error))
    if places:
        logits.view(-1).index_fill_(0, upload(places, np.int64, device), -torch.inf)
    if masks:
        rows = upload(list(masks), np.int64, device)
        forbidden = upload(list(masks.values()), np.bool_, device)
        logits.index_copy_(0, rows, logits[rows].masked_fill_(forbidden, -torch.inf))
    return failures


def _allowed(draw: Draw, vocab_size: int) -> npt.NDArray[np.bool_]:
    sequence = draw.sequence
    allowed = np.ones(vocab_size, np.bool_)
    if (listed := sequence.job.request.sampling.allowed_token_ids) is not None:
        allowed[:] = False
        allowed[list(listed)] = True
    if sequence.grammar is not None:
        allowed &= sequence.grammar.allowed_after(sequence.output_ids)
    allowed[_banned_now(sequence)] = False
    if not allowed.any():
        raise GuideError("the guide, allowed_token_ids and the banned words leave no next token")
    unstopped = allowed.copy()
    unstopped[_premature_stops(draw)] = False
    # Where a guide can only end, it outranks min_tokens.
    return unstopped if unstopped.any() else allowed


def _banned_now(sequence: Sequence) -> list[int]:
    """The tokens that would complete a banned word inside the answer."""
    answered = len(sequence.token_ids) - sequence.job.answer_start
    return [
        last
        for *start, last in sequence.job.request.sampling.banned_sequences
        if not start or (len(start) <= answered and sequence.token_ids[-len(start) :] == start)
    ]


def _premature_stops(draw: Draw) -> list[int]:
    job = draw.sequence.job
    too_early = draw.position - job.prompt_len < job.request.stopping.min_tokens
    return list(job.stop_token_ids) if too_early else []
