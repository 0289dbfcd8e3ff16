"""Matrix products on a CPU, each row of which gets the same bits whatever the other rows."""

import torch
from torch.nn import functional

from baton.engines.builtin.kernels.cpu import matmul
from baton.engines.builtin.kernels.cpu.target import TARGET


class CpuLinear:
    """With a stack of weights and biases, each call says which rows take which."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        self.packed_weight = matmul.pack(_narrowest(weight))
        self._output_size = weight.shape[-2]
        self._padding = -weight.shape[-2] % matmul.PANEL
        self._bias = None if bias is None else functional.pad(bias, (0, self._padding))

    def __call__(self, rows: torch.Tensor, blocks: torch.Tensor | None = None) -> torch.Tensor:
        output = matmul.matmul(rows, self.packed_weight, self._bias, blocks)
        return output[:, : self._output_size].contiguous() if self._padding else output


def _narrowest(weight: torch.Tensor) -> torch.Tensor:
    """In 16 bits if that changes no value, as for a 16-bit checkpoint that is served in float32.

    A product with few rows takes as long as reading its weight, so this halves its time.
    """
    if weight.dtype == torch.float32:
        for dtype in (torch.bfloat16, torch.float16)[: 1 + TARGET.has_float16]:
            if torch.equal(narrow := weight.to(dtype), weight):
                return narrow
    return weight
