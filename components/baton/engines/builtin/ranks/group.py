"""What the layers need of the ranks that hold a model together."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class RankGroup:
    """One rank, with nobody to talk to. With a size above 1 it serves to time that rank's share.

    Every rank of a connected group must make the same calls in the same order.
    """

    rank: int = 0
    size: int = 1

    @property
    def waits_for_device(self) -> bool:
        """Whether the host takes part in each call, so that no CUDA graph can hold one."""
        return False

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Under exact numerics the ranks are added in order. It may overwrite `tensor`."""
        return tensor

    def sum_in_any_order(self, tensor: torch.Tensor) -> torch.Tensor:
        """It may overwrite `tensor`."""
        return tensor

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's, along a new first dimension."""
        return tensor.expand(self.size, *tensor.shape)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrite it with rank 0's."""


ALONE = RankGroup()
