"""Numbers in FP8 (e4m3): weights, each with the scales that restore it, and keys."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# A checkpoint's scales fit keys without the Hadamard transform, which can raise the largest one.
KEY_HEADROOM = 2
BLOCK_SIZE = 128  # the inputs that share a scale, unless all of an output's do


@dataclass(frozen=True, eq=False)
class Fp8Weight:
    """A matrix, or a stack of them. Each output has its own scales, so two can be joined."""

    bits: torch.Tensor  # [..., output, input], as bytes, since few operations take FP8
    scales: torch.Tensor  # float32 [..., output, block of inputs]
    dtype: torch.dtype  # of the rows that it multiplies

    @property
    def values(self) -> torch.Tensor:
        return self.bits.view(FP8)

    @property
    def shape(self) -> torch.Size:
        return self.bits.shape

    @property
    def num_blocks(self) -> int:
        return self.scales.shape[-1]

    def __getitem__(self, index: torch.Tensor | int | None) -> "Fp8Weight":
        return Fp8Weight(self.bits[index], self.scales[index], self.dtype)


Weight = torch.Tensor | Fp8Weight


def quantized(weight: Weight) -> Fp8Weight:
    """With a scale for each output. Only one matrix of a stack is in float32 at a time."""
    if isinstance(weight, Fp8Weight):
        return weight
    if weight.ndim > 2:
        return quantized(joined([quantized(matrix)[None] for matrix in weight]))
    largest = weight.abs().amax(dim=1, keepdim=True).float()
    scales = torch.where(largest > 0, largest / FP8_MAX, 1)
    values = (weight / scales).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
    return Fp8Weight(values.view(torch.uint8), scales, weight.dtype)


def expanded(weight: Weight) -> torch.Tensor:
    if not isinstance(weight, Fp8Weight):
        return weight
    if len(weight.shape) > 2:
        return torch.stack([expanded(weight[index]) for index in range(weight.shape[0])])
    scales = weight.scales
    if weight.num_blocks > 1:
        scales = scales.repeat_interleave(BLOCK_SIZE, dim=1)[:, : weight.shape[1]]
    return weight.values.float().mul_(scales).to(weight.dtype)


def joined(weights: Sequence[Weight]) -> Weight:
    """Along the first dimension. If they are not all quantized alike, they are expanded."""
    parts = [weight for weight in weights if isinstance(weight, Fp8Weight)]
    if len(parts) < len(weights) or len({part.num_blocks for part in parts}) > 1:
        return torch.cat([expanded(weight) for weight in weights])
    bits, scales = torch.cat([p.bits for p in parts]), torch.cat([p.scales for p in parts])
    return Fp8Weight(bits, scales, parts[0].dtype)


def hadamard_size(head_size: int) -> int:
    """How many of a head's columns are mixed before its keys are rounded to FP8.

    A few columns of a key are far larger than the rest, and so are their errors. A Hadamard
    transform spreads them, and since the queries get it too, it changes no score. Its butterflies
    join a head's two halves, and then columns that are 1, 2, 4 and so on apart.
    """
    return head_size & -head_size


def has_fp8(device: torch.device) -> bool:
    """Whether a GPU has instructions for it. Triton's interpreter stands for one that does."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)
