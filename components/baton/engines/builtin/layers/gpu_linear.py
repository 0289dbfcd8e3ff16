"""Matrix products on a GPU: Baton's kernel for few rows, and cuBLAS for more."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch.nn import functional

from baton.engines.builtin.executor.padding import padded_size, padded_sizes
from baton.engines.builtin.kernels.matmul import FEW_ROWS, matmul
from baton.engines.builtin.kernels.matrix_vector import matrix_vector

# For each kind of product, whether cuBLAS adds in order at each padded number of rows.
_in_order: defaultdict[object, dict[int, bool]] = defaultdict(dict)


@dataclass(frozen=True, eq=False)
class GpuLinear:
    """If `exact`, cuBLAS runs only where it was seen to give the bits of Baton's kernel."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    exact: bool

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        num_rows, size = len(rows), padded_size(len(rows))
        if num_rows == 1 and not self.exact:
            return matrix_vector(rows, self.weight, self.bias)
        if num_rows <= FEW_ROWS or (self.exact and not self._cublas_is_in_order(size)):
            return matmul(rows, self.weight, self.bias)
        if self.exact and num_rows < size:
            padded = functional.pad(rows, (0, 0, 0, size - num_rows))
            return functional.linear(padded, self.weight, self.bias)[:num_rows]
        return functional.linear(rows, self.weight, self.bias)

    def _cublas_is_in_order(self, size: int) -> bool:
        """The warm-up begins with the largest step, so every size is tried before a request."""
        weight, has_bias = self.weight, self.bias is not None
        if not weight.is_cuda:  # Triton's interpreter
            return False
        known = _in_order[weight.shape, weight.dtype, weight.device, has_bias, _cublas_settings()]
        if size not in known:
            sizes = [each for each in padded_sizes(size) if each > FEW_ROWS and each not in known]
            known |= _try_cublas(weight, has_bias, sizes)
            torch.cuda.empty_cache()  # or the trial's memory would count as a step's
        return known[size]


def _cublas_settings() -> tuple[object, ...]:
    """They belong to the whole process, so a program that embeds the engine may change them."""
    flags = torch.backends.cuda.matmul
    return (
        torch.backends.cuda.preferred_blas_library(),
        flags.fp32_precision,
        flags.allow_bf16_reduced_precision_reduction,
        flags.allow_fp16_reduced_precision_reduction,
        flags.allow_fp16_accumulation,
    )


def _try_cublas(like: torch.Tensor, has_bias: bool, sizes: list[int]) -> dict[int, bool]:
    generator = torch.Generator(like.device).manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return like.new_empty(shape).normal_(generator=generator)

    num_outputs, num_inputs = like.shape
    rows, weight = random(max(sizes), num_inputs), random(num_outputs, num_inputs)
    bias = random(num_outputs) if has_bias else None
    # Rounding to 16 bits hides most changes of order. So every other output's terms cancel, which
    # leaves nothing but the sum's own rounding.
    half = num_inputs // 2
    rows[:, -half:] = rows[:, :half]
    weight[::2, -half:] = -weight[::2, :half]
    if bias is not None:
        bias[::2] = 0
    expected = matmul(rows, weight, bias)
    return {
        size: torch.equal(functional.linear(rows[:size], weight, bias), expected[:size])
        for size in sizes
    }
