"""Each of the CPU's kernels against plain PyTorch, and against itself in other batches."""

import ctypes
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.nn import functional

from baton.contract import StartError
from baton.engines.builtin.kernels.cpu import compiler
from baton.engines.builtin.kernels.cpu.launch import Kernel
from baton.engines.builtin.kernels.cpu.target import TARGET
from baton.engines.builtin.layers import cpu_backend, onednn_linear
from baton.engines.builtin.layers.cpu_backend import CpuBackend
from baton.engines.builtin.layers.cpu_linear import CpuLinear
from tests.support import reference_backend
from tests.support.kernel_cases import (
    ACTIVATIONS,
    ATTENTION_VARIANTS,
    EXPERT_CASES,
    attend,
    attention_case,
    experts_case,
    rounded,
)
from tests.support.paged import batch_of, decoder_for, paged_logits, random_prompts, relative_error
from tests.support.tiny_models import VOCAB_SIZE

CPU = torch.device("cpu")
backend = CpuBackend(exact=True)
TOLERANCES = {torch.float32: 1e-6, torch.bfloat16: 8e-3, torch.float16: 1e-3}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
# (tokens already cached, new tokens) for each span
SPANS = [(0, 1), (47, 1), (48, 1), (301, 1), (0, 2), (0, 133), (64, 33), (77, 50)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@Kernel
def _map(program, source, target, *, function):
    (target + program.id * 8).store(function((source + program.id * 8).load(8)))


def mapped(function, source, dtype=torch.float32):
    target = torch.empty_like(source, dtype=dtype)
    _map(len(source) // 8, source, target, function=function)
    return target


def test_exp():
    x = torch.linspace(-87, 88, 80_000)
    error = mapped(lambda value: value.exp(), x) / x.double().exp() - 1
    assert error.abs().max() < 2**-23
    edges = torch.tensor([0, -0.0, -87.1, -1e30, -math.inf, math.nan, 1e30, math.inf])
    results = mapped(lambda value: value.exp(), edges)
    assert results[:5].tolist() == [1, 1, 0, 0, 0] and results[5].isnan()
    assert (results[6:] > 1e38).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_loads_and_stores_convert_as_pytorch_does(dtype):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    ties = (every_value[1:].double() / 2 + every_value[:-1].double() / 2).float()
    any_bits = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32).view(torch.float32)
    nan_that_rounding_would_carry = torch.tensor([2**31 - 1], dtype=torch.int32).view(torch.float32)
    floats = torch.cat((ties, any_bits, nan_that_rounding_would_carry))
    for source, target in ((every_value, torch.float32), (floats, dtype)):
        actual = mapped(lambda value: value, source, target)
        torch.testing.assert_close(actual, source.to(target), rtol=0, atol=0, equal_nan=True)


@each_dtype
@pytest.mark.parametrize(("outputs", "inputs", "biased"), [(37, 97, True), (192, 640, False)])
def test_matmul(dtype, outputs, inputs, biased):
    rows, weight = rounded(200, inputs, dtype=dtype), rounded(outputs, inputs, dtype=dtype)
    bias = rounded(outputs, dtype=dtype) if biased else None
    linear = backend.linear(weight.to(dtype), bias.to(dtype) if biased else None)
    whole = linear(rows.to(dtype))
    assert relative_error(whole, functional.linear(rows, weight, bias)) < TOLERANCES[dtype]
    for count in (*range(1, 14), 97):
        assert torch.equal(linear(rows[-count:].to(dtype)), whole[-count:])


@each_dtype
def test_a_float32_weight_is_kept_in_the_narrowest_type_that_holds_it(dtype):
    weight, rows = rounded(72, 100, dtype=dtype), torch.randn(5, 100)
    linear = CpuLinear(weight)
    assert linear.packed_weight.dtype == dtype
    assert relative_error(linear(rows), rows.double() @ weight.double().T) < 1e-6


@each_dtype
@pytest.mark.parametrize("width", [7, 96, 4100])
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm(dtype, width, adds):
    residual, weight = rounded(35, width, dtype=dtype), rounded(width, dtype=dtype)
    update = rounded(35, width, dtype=dtype) if adds else None
    fused_residual = residual.to(dtype, copy=True)
    actual = backend.add_rms_norm(
        fused_residual, update.to(dtype) if adds else None, weight.to(dtype), 0.1
    )
    expected = reference_backend.add_rms_norm(residual, update, weight, 0.1)
    assert relative_error(actual, expected) < TOLERANCES[dtype]
    assert torch.equal(fused_residual, residual.to(dtype))


@each_dtype
@pytest.mark.parametrize("width", [160, 2501])
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_gate(dtype, width, activation):
    gate_up = rounded(35, 2 * width, dtype=dtype)
    gate_up[0, :2] = torch.tensor([200, -200])
    actual = backend.activate_and_mul(gate_up.to(dtype), activation)
    expected = reference_backend.activate_and_mul(gate_up, activation)
    assert relative_error(actual, expected) < TOLERANCES[dtype]


@each_dtype
def test_soft_cap(dtype):
    rows = rounded(3, 259, dtype=dtype) * 16
    rows[0, :2] = torch.tensor([4096, -4096])
    expected = reference_backend.soft_cap(rows, 30.0)
    assert relative_error(backend.soft_cap(rows.to(dtype), 30.0), expected) < TOLERANCES[dtype]


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "qk_norm", "rotates"),
    [(20, 1, 128, 32, False, True), (6, 2, 64, 16, True, False), (2, 2, 40, 7, True, True)],
)
def test_attention_in_a_mixed_batch(dtype, heads, kv_heads, head_dim, block_size, qk_norm, rotates):
    case = attention_case(SPANS, heads, kv_heads, head_dim, block_size, dtype, rotates)
    norm = (torch.rand(2, head_dim) + 0.5).to(dtype).float() if qk_norm else None
    batch = batch_of(case.spans, block_size, CPU)
    actual, actual_blocks = attend(backend, case, batch, case.qkv.to(dtype, copy=True), norm)
    expected, expected_blocks = attend(reference_backend, case, batch, case.qkv, norm)
    parts = (output.split(batch.query_lens) for output in (actual, expected))
    for actual_part, expected_part in zip(*parts, strict=True):
        assert relative_error(actual_part, expected_part) < TOLERANCES[dtype]
    assert (actual_blocks - expected_blocks).abs().max() < 10 * TOLERANCES[dtype]


@each_dtype
@pytest.mark.parametrize("name", EXPERT_CASES)
def test_experts(dtype, name):
    case = experts_case(name, dtype)
    expected = case.run(reference_backend, dtype=torch.float32)
    assert relative_error(case.run(backend), expected) < TOLERANCES[dtype]


def test_a_token_of_nan_spoils_no_other_tokens_experts():
    case = experts_case("biased", torch.float32)
    expected = case.run(backend)
    case.rows[3] = case.logits[3] = torch.nan
    actual = case.run(backend)
    assert actual[3].isnan().all() and torch.equal(actual[4:], expected[4:])


@pytest.mark.parametrize("name", ["biased", "crowded"])
def test_a_tokens_experts_give_the_same_bits_whatever_the_other_tokens(name):
    case = experts_case(name, torch.float32)
    for tokens in (slice(7, 8), slice(2, 13)):
        assert torch.equal(case.run(backend, tokens=tokens), case.run(backend)[tokens])


@pytest.mark.parametrize("variant", ATTENTION_VARIANTS.values(), ids=ATTENTION_VARIANTS)
def test_attention_with_a_window(variant):
    case = attention_case(SPANS, 6, 2, 16, 16, torch.float32, **variant)
    batch = batch_of(case.spans, 16, CPU)
    actual, _ = attend(backend, case, batch, case.qkv.clone(), None)
    expected, _ = attend(reference_backend, case, batch, case.qkv, None)
    assert relative_error(actual, expected) < TOLERANCES[torch.float32]


def test_attention_reads_nothing_far_before_its_window():
    case = attention_case([(700, 1), (700, 21)], 4, 2, 16, 16, torch.float32, window=30)
    for span in case.spans:
        case.blocks[span.block_table[:38]] = math.nan
    output, _ = attend(backend, case, batch_of(case.spans, 16, CPU), case.qkv, None)
    assert output.isfinite().all()


def test_attention_reads_nothing_past_the_end_of_a_sequence():
    case = attention_case([(0, 1), (0, 21)], 4, 2, 16, 16, torch.float32)
    case.blocks.fill_(math.nan)
    output, _ = attend(backend, case, batch_of(case.spans, 16, CPU), case.qkv, None)
    assert output.isfinite().all()


def logits_in_chunks(decoder, seed):
    prompts = random_prompts([1, 17, 45, 150], VOCAB_SIZE)
    return torch.cat(paged_logits(decoder, prompts, (16, 5, 32)[seed], seed=seed))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_logits_are_equal_whatever_the_chunks_the_blocks_and_the_threads(tiny_model, dtype):
    decoder, threads = decoder_for(tiny_model, dtype=dtype), torch.get_num_threads()
    expected = logits_in_chunks(decoder, 0)
    try:
        for seed in (1, 2):
            torch.set_num_threads(seed + 1)
            assert torch.equal(logits_in_chunks(decoder, seed), expected)
    finally:
        torch.set_num_threads(threads)


def test_a_launch_ends_only_when_each_of_its_programs_has_run_once(monkeypatch):
    @Kernel
    def count(program, counts):
        (counts + program.id).store((counts + program.id).load() + 1)

    def launch_often(size):
        counts = torch.zeros(size)
        for turn in range(1, 500):
            count(size, counts)
            assert counts.tolist() == [turn] * size
            time.sleep(0.005 * (turn % 100 == 0))  # the helpers fall asleep

    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    with ThreadPoolExecutor() as engines:
        list(engines.map(launch_often, (3, 2000)))


def test_those_of_plain_pytorch_are_only_close(tiny_model):
    decoder = decoder_for(tiny_model, backend=reference_backend)
    assert 0 < relative_error(logits_in_chunks(decoder, 1), logits_in_chunks(decoder, 0)) < 1e-5


@pytest.mark.parametrize("packs", [True, False])
def test_onednns_products_with_or_without_packing(monkeypatch, packs):
    if not packs:
        monkeypatch.setattr(onednn_linear, "packing_works", lambda dtype: False)
    rows, weight, bias = torch.randn(5, 100), torch.randn(72, 100), torch.randn(72)
    actual = onednn_linear.OneDnnLinear(weight, bias)(rows)
    assert relative_error(actual, functional.linear(rows, weight, bias)) < 1e-6


@pytest.mark.parametrize(
    ("exact", "kind"), [(True, CpuLinear), (False, onednn_linear.OneDnnLinear)]
)
def test_only_fast_numerics_leave_bfloat16_to_onednn(monkeypatch, exact, kind):
    monkeypatch.setattr(cpu_backend, "packing_works", lambda dtype: True)
    assert type(CpuBackend(exact).linear(torch.ones(64, 64).bfloat16())) is kind


def test_float16_is_refused_on_a_processor_that_cannot_convert_it(monkeypatch):
    monkeypatch.setattr(cpu_backend, "TARGET", TARGET._replace(has_float16=False))
    with pytest.raises(StartError, match="float16 needs a processor with AVX2"):
        backend.linear(torch.ones(8, 8).half())


@pytest.mark.slow
def test_the_kernels_hold_with_the_fewest_instructions():
    tests = "(matmul or mixed_batch or whatever) and not torch.float16 and not [float16"
    command = [sys.executable, "-m", "pytest", __file__, "-k", tests]
    env = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


class TestCompiledCode:
    @pytest.fixture
    def compiles(self, tmp_path, monkeypatch):
        """Loads a function that returns its argument, and says whether that took a compile."""
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        spy = mock.Mock(wraps=compiler._compile)
        monkeypatch.setattr(compiler, "_compile", spy)

        def load(number):
            spy.reset_mock()
            owner = compiler.load(f"define i32 @entry() {{ ret i32 {number} }}")
            assert ctypes.CFUNCTYPE(ctypes.c_int)(owner.get_function_address("entry"))() == number
            return spy.called

        return load

    def test_a_folder_that_others_can_write_to_is_not_read(self, compiles, tmp_path):
        assert [compiles(1), compiles(1)] == [True, False]
        (tmp_path / "baton/kernels").chmod(0o770)
        assert compiles(1)

    def test_it_is_kept_for_each_source_and_processor(self, compiles, monkeypatch):
        assert [compiles(1), compiles(2), compiles(1)] == [True, True, False]
        monkeypatch.setattr(compiler, "TARGET", TARGET._replace(cpu="generic"))
        assert compiles(1)

    @pytest.mark.parametrize("num_bytes", [0, 100])
    def test_a_file_that_was_cut_short_is_replaced(self, compiles, tmp_path, num_bytes):
        compiles(1)
        (path,) = (tmp_path / "baton/kernels").iterdir()
        os.truncate(path, num_bytes)
        assert [compiles(1), compiles(1)] == [True, False]

    def test_it_runs_where_nothing_can_be_kept(self, compiles, tmp_path):
        (tmp_path / "baton").touch()
        assert [compiles(1), compiles(1)] == [True, True]


_FIRST_AND_LAST_LAUNCHES = """
import threading, torch
from baton.engines.builtin.kernels.cpu.elementwise import soft_cap

def launch():
    rows = torch.ones(512, 8)
    start.wait()
    for _ in range(50):
        soft_cap(rows, 2.0)
    threading.main_thread().join()
    threading.Event().wait(0.05)  # for the helpers to go to sleep
    print(soft_cap(rows, 2.0).gt(0).all().item(), flush=True)

torch.set_num_threads(2)
soft_cap(torch.ones(1, 8), 2.0)
start = threading.Barrier(3)
for _ in range(2):
    threading.Thread(target=launch).start()
start.wait()
threading.Event().wait(0.2)
"""


@pytest.mark.slow
def test_two_threads_may_launch_first_together_and_last_after_the_main_thread_has_ended():
    command = [sys.executable, "-c", _FIRST_AND_LAST_LAUNCHES]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout.count("True")) == (0, 2), done.stderr
