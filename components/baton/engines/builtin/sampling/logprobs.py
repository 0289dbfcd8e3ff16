"""The model's own log probabilities, before any penalty or filter. No row depends on another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from baton.contract import Logprobs, Sampling
from baton.engines.builtin.executor.staging import upload


def log_softmax(logits: torch.Tensor) -> torch.Tensor:
    """In float32."""
    if logits.is_cuda:
        from baton.engines.builtin.kernels import log_softmax as kernel  # imports Triton

        return kernel.log_softmax(logits)
    return logits.float().log_softmax(dim=1)


def top_tokens(logprobs: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's likeliest token ids, and their values. Of two that tie, the lower id is first.

    `topk` breaks ties in an order that follows the batch and `count`, so it gets keys with no ties.
    """
    vocab_size = logprobs.shape[1]
    if count == 0:
        nothing = logprobs.new_empty((len(logprobs), 0))  # a view would keep `logprobs` alive
        return nothing.long(), nothing
    # The bits of floats that are not negative rise with their values.
    keys = logprobs.abs().view(torch.int32).long().mul_(vocab_size)
    keys += torch.arange(vocab_size, device=logprobs.device)
    token_ids = keys.topk(min(count, vocab_size), largest=False).indices
    return token_ids, logprobs.gather(1, token_ids)


def token_ranks(logprobs: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
    """The place of each row's token in the order of `top_tokens`, from 1."""
    chosen = logprobs.gather(1, token_ids[:, None])
    has_lower_id = torch.arange(logprobs.shape[1], device=logprobs.device) < token_ids[:, None]
    return torch.where(has_lower_id, logprobs >= chosen, logprobs > chosen).sum(dim=1) + 1


class LogprobTable(NamedTuple):
    """The log probabilities of the sampled rows that ask for them."""

    rows: dict[int, int]  # how many alternatives each wants
    values: torch.Tensor
    indices: torch.Tensor

    @classmethod
    def of(cls, logits: torch.Tensor, params: Sequence[Sampling]) -> "LogprobTable | None":
        rows = {
            row: sampling.logprobs
            for row, sampling in enumerate(params)
            if sampling.logprobs is not None
        }
        if not rows:
            return None
        indices = upload(list(rows), np.int64, logits.device)
        return cls(rows, log_softmax(logits[indices]), indices)

    def lookup(self, token_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The tensors that `read_logprobs` takes, once they are on the host."""
        chosen = self.values.gather(1, token_ids[self.indices, None])
        return chosen, *top_tokens(self.values, max(self.rows.values()))


def read_logprobs(
    rows: dict[int, int],
    chosen: list[list[float]],
    top_ids: list[list[int]],
    top_values: list[list[float]],
) -> dict[int, Logprobs]:
    return {
        row: Logprobs(value, tuple(zip(ids[:count], values[:count], strict=True)))
        for (row, count), (value,), ids, values in zip(
            rows.items(), chosen, top_ids, top_values, strict=True
        )
    }
