"""Float32 products on a CPU with a weight that is stored in 16 bits.

A product with few rows takes as long as reading its weight, so half the bytes take half the time.
"""

import functools
import math
from typing import Self

import torch
from torch.nn import functional

MAX_ROWS = 32  # past this the arithmetic is the cost, and oneDNN's is faster

_TOP_EXPONENT = 15  # float16's largest
_SMALLEST_STEP = 2**-24  # between float16's smallest values


class Fp16Weight:
    def __init__(self, scaled: torch.Tensor, bias: torch.Tensor | None, scale: float) -> None:
        scaled_bias = None if bias is None else bias * scale
        self._packed = torch.ops.quantized.linear_prepack_fp16(scaled, scaled_bias)
        self._unscale = torch.tensor(1 / scale)

    @classmethod
    def of(cls, weight: torch.Tensor, bias: torch.Tensor | None) -> Self | None:
        """None unless 16 bits hold its values, as they do those of a 16-bit checkpoint."""
        if weight.device.type != "cpu" or weight.dtype != torch.float32 or not _works():
            return None
        # A power of two rounds nothing, and lifts small bfloat16 values into float16's range.
        # Only those under 2**-32 of the largest then lose a bit, far below float32's own rounding.
        exponent = math.frexp(float(weight.abs().max()))[1]
        scale = 2.0 ** min(_TOP_EXPONENT - exponent, 32)
        scaled = weight * scale
        fits = scaled.half().float().sub_(scaled).abs_().max() <= _SMALLEST_STEP
        return cls(scaled, bias, scale) if fits else None

    def product(self, rows: torch.Tensor) -> torch.Tensor:
        scaled: torch.Tensor = torch.ops.quantized.linear_dynamic_fp16.default(rows, self._packed)
        return scaled.mul_(self._unscale)


@functools.cache
def _works() -> bool:
    """PyTorch has these operators, FBGEMM's, only on some processors, so try them once."""
    weight = torch.linspace(-1, 1, 64 * 48).view(64, 48).half().float()
    rows = torch.linspace(0, 1, 3 * 48).view(3, 48)
    try:
        product = Fp16Weight(weight, None, 1).product(rows)
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(product, functional.linear(rows, weight), rtol=1e-5, atol=1e-5)
