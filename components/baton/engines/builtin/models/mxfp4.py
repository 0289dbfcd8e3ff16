"""MXFP4: 32 numbers of four bits each, and a power of two that they share."""

import torch

from baton.engines.builtin.models.checkpoint import Checkpoint
from baton.engines.builtin.models.slices import Extent, Slice

GROUP_SIZE = 32
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # the fourth bit is the sign
_MANTISSA_BITS = 23  # of float32, whose exponent has the same bias as a scale's


def read_mxfp4(
    checkpoint: Checkpoint, name: str, count: Extent, outputs: Extent, inputs: Extent
) -> torch.Tensor:
    """A stack of weights, expanded to the checkpoint's number type."""
    groups = inputs.groups(GROUP_SIZE) if isinstance(inputs, Slice) else inputs // GROUP_SIZE
    shape = (count, outputs, groups)
    blocks = checkpoint.packed(f"{name}_blocks", *shape, GROUP_SIZE // 2)
    scales = checkpoint.packed(f"{name}_scales", *shape)
    values = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], device=blocks.device)
    weights = blocks.new_empty((*scales.shape, GROUP_SIZE), dtype=checkpoint.dtype).flatten(-2)
    for weight, pairs, exponents in zip(weights, blocks, scales, strict=True):
        codes = torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)
        powers = (exponents.int() << _MANTISSA_BITS).view(torch.float32)
        weight.copy_((values[codes.int()] * powers[..., None]).flatten(-2))
    return weights
