"""FP8 in the kernels of both devices. Triton's run on a GPU, or else in its interpreter."""

import pytest
import torch

from baton.engines.builtin.kernels.cpu.launch import Kernel
from baton.engines.builtin.kernels.quantize import quantize_rows
from baton.engines.builtin.layers.cpu_backend import CpuBackend
from baton.engines.builtin.layers.fp8 import FP8, expanded, quantized
from baton.engines.builtin.layers.triton_backend import TritonBackend
from tests.support import reference_backend
from tests.support.interpreter import fp8_as_on_a_gpu, quick_interpreter  # noqa: F401
from tests.support.kernel_cases import attend, attention_case, experts_case, fp8_weight, rounded
from tests.support.paged import batch_of, relative_error

ON_GPU = torch.cuda.is_available()
CPU, DEVICE = torch.device("cpu"), torch.device("cuda" if ON_GPU else "cpu")
DTYPE, TOLERANCE = (torch.bfloat16, 8e-3) if ON_GPU else (torch.float16, 1e-3)
EVERY_FP8 = torch.arange(256, dtype=torch.uint8).view(FP8)
TRITON = TritonBackend(exact=True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@Kernel
def _convert(program, source, target):
    (target + program.id * 8).store((source + program.id * 8).load(8))


def converted(source, dtype):
    target = torch.empty(len(source), dtype=dtype)
    _convert(len(source) // 8, source, target)
    return target


def assert_same_numbers(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def test_the_cpu_reads_every_number():
    assert_same_numbers(converted(EVERY_FP8, torch.float32), EVERY_FP8)


def test_the_cpu_rounds_to_the_nearest_and_saturates():
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    for numbers in (every_half, every_half.nextafter(torch.tensor(0.0))):
        assert_same_numbers(converted(numbers, FP8), numbers.clamp(-448, 448).to(FP8))


def test_a_weights_error_is_within_half_a_place_of_each_outputs_own_size():
    weight = torch.randn(3, 5, 200) * torch.tensor([1e-6, 1, 0, 30, 1e6])[:, None]
    error = (expanded(quantized(weight)) - weight).abs()
    assert (error <= weight.abs() / 16 + weight.abs().amax(2, keepdim=True) * 3e-6).all()
    assert error.any()


def test_each_rows_largest_number_keeps_its_value():
    rows = torch.randn(5, 300) * torch.tensor([1e-3, 1, 50, 3000, 0])[:, None]
    rows = rows.to(DEVICE, DTYPE)
    values, scales = quantize_rows(rows)
    restored, rows = values.float() * scales, rows.float()
    torch.testing.assert_close(restored.abs().amax(1), rows.abs().amax(1), rtol=1e-6, atol=0)
    assert ((restored - rows).abs() <= rows.abs() / 16 + scales * 2**-10).all()


@pytest.mark.parametrize("blocks", [False, True], ids=["rows", "blocks"])
@pytest.mark.parametrize("num_rows", [1, 20, 70, *([200, 1000] if ON_GPU else [])])
def test_a_product(num_rows, blocks):
    weight, bias = fp8_weight(80, 304, blocks=blocks), rounded(80, dtype=DTYPE)
    rows = rounded(num_rows, 304, dtype=DTYPE)
    linear = TRITON.linear(weight(DEVICE, DTYPE), bias.to(DEVICE, DTYPE))
    expected = reference_backend.linear(weight(CPU, torch.float32), bias)(rows)
    assert relative_error(linear(rows.to(DEVICE, DTYPE)), expected) < TOLERANCE
    on_cpu = CpuBackend(True).linear(weight(CPU, torch.float32), bias)(rows)
    assert 0.005 < relative_error(on_cpu, expected) < 0.05, "it leaves the rows as they are"


def test_a_weight_whose_sides_do_not_fit_the_instructions_is_expanded():
    weight, rows = fp8_weight(6, 40), rounded(3, 40, dtype=DTYPE)
    actual = TRITON.linear(weight(DEVICE, DTYPE))(rows.to(DEVICE, DTYPE))
    assert relative_error(actual, rows @ expanded(weight(CPU, torch.float32)).T) < TOLERANCE


@pytest.mark.parametrize(("name", "fp8"), [("biased", "blocks"), ("crowded", "rows")])
def test_experts(name, fp8):
    """16 bits between the two products may round an activation to the next FP8."""
    case = experts_case(name, DTYPE, width=144, size=160, fp8=fp8)
    expected = case.run(reference_backend, dtype=torch.float32)
    assert relative_error(case.run(TRITON, DEVICE), expected) < 0.02
    assert relative_error(case.run(CpuBackend(True), dtype=torch.float32), expected) < 0.1


@pytest.mark.parametrize("kv_scales", [None, [[0.5, 0.004], [3.0, 0.02]]], ids=["plain", "scaled"])
@pytest.mark.parametrize(
    ("backend", "device"), [(TRITON, DEVICE), (CpuBackend(True), CPU)], ids=["triton", "cpu"]
)
def test_attention_on_a_cache_in_fp8(backend, device, kv_scales):
    """The smallest scale saturates some keys."""
    spans = [(0, 1), (301, 1), (0, 9), (77, 50)]
    case = attention_case(spans, 4, 2, 32, 16, DTYPE, fp8=True, kv_scales=kv_scales)
    qkv = case.qkv.to(device, DTYPE, copy=True)
    actual, blocks = attend(backend, case, batch_of(case.spans, 16, device), qkv, None)
    batch = batch_of(case.spans, 16, CPU)
    expected, expected_blocks = attend(reference_backend, case, batch, case.qkv, None)
    assert (blocks != expected_blocks).float().mean() < 1e-4
    assert relative_error(actual, expected) < 2 * TOLERANCE


@pytest.mark.parametrize("head_size", [16, 80])
def test_so_it_is_with_heads_that_need_padding(head_size):
    case = attention_case([(70, 1), (20, 9)], 2, 1, head_size, 16, DTYPE, fp8=True)
    qkv = case.qkv.to(DEVICE, DTYPE, copy=True)
    actual, _ = attend(TRITON, case, batch_of(case.spans, 16, DEVICE), qkv, None)
    expected, _ = attend(reference_backend, case, batch_of(case.spans, 16, CPU), case.qkv, None)
    assert relative_error(actual, expected) < 2 * TOLERANCE


@pytest.mark.parametrize(
    ("backend", "device"), [(TRITON, DEVICE), (CpuBackend(True), CPU)], ids=["triton", "cpu"]
)
def test_a_large_column_of_keys_and_queries_keeps_most_of_its_bits(backend, device):
    """Rounded as it is, that column alone would move a score by up to 2."""
    case = attention_case([(0, 40)], 1, 1, 128, 16, DTYPE, rotates=False)
    case.qkv[:, [5, 128 + 5]] += 18
    batch = batch_of(case.spans, 16, CPU)
    expected, _ = attend(reference_backend, case, batch, case.qkv, None)
    case.fp8, qkv = True, case.qkv.to(device, DTYPE, copy=True)
    actual, _ = attend(backend, case, batch_of(case.spans, 16, device), qkv, None)
    assert relative_error(actual, expected) < 0.15


def test_attention_to_32000_keys_loses_nothing_but_their_rounding():
    backend = TRITON if ON_GPU else CpuBackend(True)
    case = attention_case([(31_999, 1), (31_990, 10)], 4, 1, 128, 32, DTYPE, fp8=True)
    case.blocks += 1  # sums that only grow show a lack of bits
    qkv = case.qkv.to(DEVICE, DTYPE, copy=True)
    actual, _ = attend(backend, case, batch_of(case.spans, 32, DEVICE), qkv, None)
    expected, _ = attend(reference_backend, case, batch_of(case.spans, 32, CPU), case.qkv, None)
    print(f"relative error: {relative_error(actual, expected):.1e}")
    assert relative_error(actual, expected) < TOLERANCE
