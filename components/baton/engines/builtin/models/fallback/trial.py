"""Shows that a model gives on the paged cache what it gives in `transformers` alone."""

import random
import warnings

import torch

from baton.arithmetic import ceil_div
from baton.engines.builtin.core import ScheduledSequence
from baton.engines.builtin.executor.batch import Batch, BatchBuilder
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.models.model import Model
from baton.engines.builtin.models.unsupported import UnsupportedModelError

_LENGTH, _NUM_DECODES, _BLOCK_SIZE = 24, 5, 16
_FAR_POSITION = 16384  # past the lengths at which models change their frequencies
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


def trial_tokens(config: ModelConfig) -> list[int]:
    return random.Random(0).choices(range(config.vocab_size), k=min(_LENGTH, config.max_model_len))


def check_logits(model: Model, expected: torch.Tensor) -> None:
    """The last tokens are computed one by one, and all follow another sequence's in their step.

    So the logits differ if tokens reach each other in any way but through attention.
    """
    token_ids = trial_tokens(model.config)
    table = list(range(1, ceil_div(len(token_ids), _BLOCK_SIZE) + 1))
    cache = KVCache(model.kv_cache_spec(_BLOCK_SIZE), len(table) + 1, model.device)
    far = min(_FAR_POSITION, model.config.max_model_len - 1)
    num_decodes = min(_NUM_DECODES, len(token_ids) - 1)
    start, logits = 0, []
    for end in range(len(token_ids) - num_decodes, len(token_ids) + 1):
        position = 0 if start else far
        other = ScheduledSequence(0, [0], position, [0] * (position // _BLOCK_SIZE + 1))
        batch = _batch(model, other, ScheduledSequence(1, token_ids[start:end], start, table))
        logits.append(model.lm_head(model(batch, cache))[1:].float())
        start = end
    # An offset on all of a row's logits changes no probability, and would hide an error.
    actual, expected = (
        each - each.mean(dim=1, keepdim=True) for each in (torch.cat(logits), expected.float())
    )
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    # Medians, since rounding may send a token to another expert.
    error = max(float(part.median()) for part in errors.tensor_split([-num_decodes or 1]))
    if not error < _TOLERANCES[model.dtype]:
        raise UnsupportedModelError(
            f"on the paged cache its logits are {error:.1%} off those of transformers, so its "
            "tokens depend on each other through more than attention, or it overflows its dtype"
        )


def waits_for_device(model: Model) -> bool:
    """Whether a step reads a tensor on the host, as most mixtures of experts do."""
    if model.device.type != "cuda":
        return False
    cache = KVCache(model.kv_cache_spec(_BLOCK_SIZE), 1, model.device)
    batch, mode = (
        _batch(model, ScheduledSequence(0, [0, 0], 0, [0])),
        torch.cuda.get_sync_debug_mode(),
    )
    model(batch, cache)  # a first use may wait for other reasons
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model(batch, cache)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(each.message) for each in caught)


def _batch(model: Model, *sequences: ScheduledSequence) -> Batch:
    builder = BatchBuilder(sequences, _BLOCK_SIZE, model.backend.exact)
    return builder.upload(builder.shape, model.device)
