import platform

import pytest
import torch

from baton.engines.builtin.layers.cpu_fp16_gemm import MAX_ROWS
from baton.engines.builtin.layers.cpu_linear import CpuLinear


def random_values(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    magnitudes = 10 ** (-8 * torch.rand(shape, generator=generator))
    return torch.randn(shape, generator=generator) * magnitudes


@pytest.mark.skipif(platform.machine() != "x86_64", reason="FBGEMM is built for x86")
@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
@pytest.mark.parametrize("rows", [1, 5, MAX_ROWS, MAX_ROWS + 1])
def test_a_16_bit_weight_gives_float32s_precision(rows, size):
    weight = (random_values(72, 100) * size).bfloat16().float()
    bias, inputs = random_values(72) * size, random_values(rows, 100)
    linear = CpuLinear(weight, bias)
    exact = inputs.double() @ weight.double().T + bias
    assert linear.fp16_weight is not None
    assert (linear(inputs) - exact).abs().max() < 1e-6 * exact.abs().max()


@pytest.mark.parametrize("spoiler", [1 + 2**-20, torch.nan, torch.inf])
def test_a_weight_that_16_bits_would_change_is_left_alone(spoiler):
    weight = torch.ones(8, 8)
    weight[3, 4] = spoiler
    assert CpuLinear(weight).fp16_weight is None
