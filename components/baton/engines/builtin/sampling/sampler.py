"""Samples one token for each row of logits, each row with its own parameters, all on the device."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from baton.contract import Sampling
from baton.engines.builtin.executor.staging import upload
from baton.engines.builtin.sampling.noise import NoiseKey, add_gumbel_noise

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _GREEDY_BELOW or sampling.top_k == 1 or sampling.top_p == 0


def sample(
    logits: torch.Tensor, params: Sequence[Sampling], keys: Sequence[NoiseKey | None]
) -> torch.Tensor:
    """A row whose key is None is greedy."""
    token_ids = logits.argmax(dim=1)
    noisy = {row: key for row, key in enumerate(keys) if key is not None}
    if noisy:
        rows = upload(list(noisy), np.int64, logits.device)
        scores = filtered_scores(logits[rows], [params[row] for row in noisy])
        add_gumbel_noise(scores, list(noisy.values()))
        token_ids.index_copy_(0, rows, scores.argmax(dim=1))
    return token_ids


def filtered_scores(logits: torch.Tensor, params: Sequence[Sampling]) -> torch.Tensor:
    """Float32 logits after temperature, top-k, top-p and min-p, in the order of `transformers`.

    Each filter becomes a least score, so tokens that tie stay or go together.
    """
    vocab_size = logits.shape[1]
    table = [
        (
            sampling.temperature,
            min(sampling.top_k or vocab_size, vocab_size),
            sampling.top_p,
            math.log(sampling.min_p) if sampling.min_p else -math.inf,
        )
        for sampling in params
    ]
    limits = upload(table, np.float32, logits.device)
    temperature, _, _, log_min_p = limits.chunk(4, dim=1)
    scores: torch.Tensor = logits / temperature
    if any(sampling.top_k or sampling.top_p < 1 for sampling in params):
        scores.masked_fill_(logits < least_kept_logit(logits, limits), -torch.inf)
    if any(sampling.min_p for sampling in params):
        scores.masked_fill_(scores < scores.amax(dim=1, keepdim=True) + log_min_p, -torch.inf)
    return scores


def least_kept_logit(logits: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
    """Each row's threshold under its `limits`: (temperature, top_k, top_p, log of min_p)."""
    if logits.is_cuda:
        from baton.engines.builtin.kernels import threshold  # imports Triton

        return threshold.least_kept_logit(logits, limits)
    temperature, top_k, top_p, _ = limits.chunk(4, dim=1)
    # NumPy's vectorized sort is many times faster than PyTorch's.
    ranked = torch.from_numpy(np.sort(logits.float().numpy(), axis=1)).flip(1)
    kth = ranked.gather(1, top_k.long() - 1)
    mass = (
        (ranked / temperature).masked_fill_(ranked < kth, -torch.inf).softmax(dim=1).cumsum(dim=1)
    )
    last = torch.searchsorted(mass, top_p.contiguous()).clamp_(max=ranked.shape[1] - 1)
    # At top_p = 1 a sum that rounds up early would cut the tail.
    return torch.where(top_p < 1, torch.maximum(kth, ranked.gather(1, last)), kth)
