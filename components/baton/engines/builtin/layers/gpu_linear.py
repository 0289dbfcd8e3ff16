"""Matrix products on a GPU: Baton's kernel for few rows, and cuBLAS for more."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from baton.engines.builtin.executor.padding import padded_size, padded_sizes
from baton.engines.builtin.kernels.matmul import FEW_ROWS, matmul
from baton.engines.builtin.kernels.matrix_vector import matrix_vector
from baton.engines.builtin.kernels.quantize import quantize_rows
from baton.engines.builtin.layers.fp8 import Fp8Weight, quantized

_FEW_FP8_ROWS = 256  # up to here Baton's kernel is faster than PyTorch's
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
        weight, has_bias = self.weight, self.bias is not None
        return _is_in_order(weight, has_bias, size, _try_cublas)


@dataclass(frozen=True, eq=False)
class Fp8Linear:
    """Each row is quantized with a scale of its own. PyTorch's product takes cuBLAS's part."""

    weight: Fp8Weight
    bias: torch.Tensor | None
    exact: bool

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        num_rows, size = len(rows), padded_size(len(rows))
        if num_rows <= _FEW_FP8_ROWS or not self._pytorch_fits(size):
            return matmul(rows, self.weight, self.bias)
        if num_rows < size:
            rows = functional.pad(rows, (0, 0, 0, size - num_rows))
        return _scaled_mm(rows, self.weight, self.bias)[:num_rows]

    def _pytorch_fits(self, size: int) -> bool:
        weight, has_bias = self.weight, self.bias is not None
        if weight.num_blocks > 1 or weight.dtype != torch.bfloat16 or not weight.bits.is_cuda:
            return False
        return not self.exact or _is_in_order(weight.bits, has_bias, size, _try_scaled_mm)


def _scaled_mm(rows: torch.Tensor, weight: Fp8Weight, bias: torch.Tensor | None) -> torch.Tensor:
    values, scales = quantize_rows(rows)
    return torch._scaled_mm(
        values,
        weight.values.T,
        scales,
        weight.scales.view(1, -1),
        bias,
        out_dtype=rows.dtype,
        use_fast_accum=True,
    )


def _is_in_order(
    weight: torch.Tensor,
    has_bias: bool,
    size: int,
    trial: Callable[[torch.Tensor, bool, list[int]], dict[int, bool]],
) -> bool:
    """The warm-up begins with the largest step, so every size is tried before a request."""
    if not weight.is_cuda:  # Triton's interpreter
        return False
    known = _in_order[weight.shape, weight.dtype, weight.device, has_bias, _cublas_settings()]
    if size not in known:
        few = _FEW_FP8_ROWS if weight.itemsize == 1 else FEW_ROWS
        sizes = [each for each in padded_sizes(size) if each > few and each not in known]
        known |= trial(weight, has_bias, sizes)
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
    rows, weight, bias = _cancelling_operands(like, like.dtype, has_bias, max(sizes))
    expected = matmul(rows, weight, bias)
    return {
        size: torch.equal(functional.linear(rows[:size], weight, bias), expected[:size])
        for size in sizes
    }


def _try_scaled_mm(like: torch.Tensor, has_bias: bool, sizes: list[int]) -> dict[int, bool]:
    rows, plain, bias = _cancelling_operands(like, torch.bfloat16, has_bias, max(sizes))
    weight = quantized(plain)
    expected = matmul(rows, weight, bias)
    return {
        size: torch.equal(_scaled_mm(rows[:size], weight, bias), expected[:size]) for size in sizes
    }


def _cancelling_operands(
    like: torch.Tensor, dtype: torch.dtype, has_bias: bool, num_rows: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Rows, a weight and a bias.

    Rounding to 16 bits hides most changes of order. So every other output's terms cancel, which
    leaves nothing but the sum's own rounding.
    """
    generator = torch.Generator(like.device).manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return like.new_empty(shape, dtype=dtype).normal_(generator=generator)

    num_outputs, num_inputs = like.shape
    rows, weight = random(num_rows, num_inputs), random(num_outputs, num_inputs)
    bias = random(num_outputs) if has_bias else None
    half = num_inputs // 2
    rows[:, -half:] = rows[:, :half]
    weight[::2, -half:] = -weight[::2, :half]
    if bias is not None:
        bias[::2] = 0
    return rows, weight, bias
