"""The layers whose results come from several ranks."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from baton.arithmetic import ceil_div
from baton.engines.builtin.layers.linear import Linear, Transform
from baton.engines.builtin.ranks.group import RankGroup


def summed(layer: Transform, ranks: RankGroup) -> Transform:
    """For a layer of whose inputs each rank has a share."""
    return layer if ranks.size == 1 else lambda rows: ranks.sum(layer(rows))


def gathered(linear: Linear, num_outputs: int, ranks: RankGroup) -> Linear:
    """For a layer of whose outputs each rank has an equal share, or the last a smaller one."""
    width = ceil_div(num_outputs, ranks.size)

    def all_outputs(rows: torch.Tensor) -> torch.Tensor:
        own = linear(rows)
        if own.shape[1] < width:
            own = functional.pad(own, (0, width - own.shape[1]))
        return ranks.gather(own).transpose(0, 1).flatten(1)[:, :num_outputs].contiguous()

    return linear if ranks.size == 1 else all_outputs


def across_heads(norm: Transform, num_heads: int, ranks: RankGroup) -> Transform:
    """For a function of all of a token's heads, which several ranks may each hold."""
    repeats = max(ranks.size // num_heads, 1)

    def own_heads(rows: torch.Tensor) -> torch.Tensor:
        whole = norm(ranks.gather(rows)[::repeats].transpose(0, 1).flatten(1))
        return whole.narrow(1, ranks.rank // repeats * rows.shape[1], rows.shape[1])

    return norm if ranks.size == 1 else own_heads


@dataclass(frozen=True)
class Embedding:
    weight: torch.Tensor  # this rank's rows
    first_token: int
    ranks: RankGroup

    def __call__(self, token_ids: torch.Tensor) -> torch.Tensor:
        if self.ranks.size == 1:
            return functional.embedding(token_ids, self.weight)
        indices = token_ids - self.first_token
        nearest = indices.clamp(0, len(self.weight) - 1)
        rows = functional.embedding(nearest, self.weight)
        # All ranks but one add zeros.
        return self.ranks.sum_in_any_order(rows.masked_fill_((nearest != indices)[:, None], 0))
