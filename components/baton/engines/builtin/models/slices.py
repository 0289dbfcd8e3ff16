"""The part of a tensor's dimension that one rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from baton.arithmetic import ceil_div


@dataclass(frozen=True)
class Slice:
    total: int
    ranges: tuple[range, ...] = ()

    @classmethod
    def share(cls, total: int, index: int, count: int, unit: int = 1) -> "Slice":
        """One of `count` nearly equal shares, each of which begins at a multiple of `unit`."""
        start, stop = (total // unit * each // count * unit for each in (index, index + 1))
        return cls(total, (range(start, total if index == count - 1 else stop),))

    @property
    def start(self) -> int:
        return self.ranges[0].start if self.ranges else 0

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def __add__(self, other: "Slice") -> "Slice":
        """Of the two dimensions end to end."""
        shifted = (range(self.total + each.start, self.total + each.stop) for each in other.ranges)
        return Slice(self.total + other.total, (*self.ranges, *shifted))

    def __mul__(self, factor: int) -> "Slice":
        """Each index becomes that many, as a head becomes its columns."""
        ranges = tuple(range(each.start * factor, each.stop * factor) for each in self.ranges)
        return Slice(self.total * factor, ranges)

    def groups(self, size: int) -> "Slice":
        """The groups of that many indices which it touches."""
        ranges = tuple(range(each.start // size, ceil_div(each.stop, size)) for each in self.ranges)
        return Slice(ceil_div(self.total, size), ranges)


Extent = int | Slice  # a number stands for the whole of a dimension


def whole_shape(shape: Sequence[Extent]) -> tuple[int, ...]:
    return tuple(each.total if isinstance(each, Slice) else each for each in shape)


def selected(tensor: torch.Tensor, shape: Sequence[Extent]) -> torch.Tensor:
    """Nothing outside the slices is read, which matters for a tensor that is mapped from a file."""
    joined = {}
    for dim, extent in enumerate(shape):
        if isinstance(extent, Slice) and len(extent) < extent.total:
            if len(extent.ranges) > 1:
                joined[dim] = extent.ranges
            else:
                tensor = tensor.narrow(dim, extent.start, len(extent))
    for dim, ranges in joined.items():
        tensor = torch.cat([tensor.narrow(dim, each.start, len(each)) for each in ranges], dim)
    return tensor
