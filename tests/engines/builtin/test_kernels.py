"""Each Triton kernel against the plain float32 path: on a GPU, or else in the interpreter."""

import numpy as np
import pytest
import torch

from baton.engines.builtin.executor.attention_plan import MIN_SPLIT_KEYS
from baton.engines.builtin.executor.batch import BatchBuilder, BatchShape
from baton.engines.builtin.executor.kv_cache import KVCache, KVCacheSpec
from baton.engines.builtin.kernels import gumbel, threshold
from baton.engines.builtin.kernels.log_softmax import log_softmax
from baton.engines.builtin.kernels.matmul import matmul
from baton.engines.builtin.kernels.matrix_vector import matrix_vector
from baton.engines.builtin.kernels.ordered_sum import ordered_sum
from baton.engines.builtin.layers.triton_backend import TritonBackend
from baton.engines.builtin.sampling.noise import add_gumbel_noise, noise_key
from baton.engines.builtin.sampling.sampler import least_kept_logit
from tests.support import reference_backend
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.kernel_cases import (
    ACTIVATIONS,
    ATTENTION_VARIANTS,
    EXPERT_CASES,
    attend,
    attention_case,
    experts_case,
    rounded,
)
from tests.support.paged import (
    batch_of,
    decoder_for,
    paged_logits,
    random_prompts,
    relative_error,
)
from tests.support.tiny_families import save_named_model
from tests.support.tiny_models import VOCAB_SIZE

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
CPU = torch.device("cpu")
triton_backend = TritonBackend(exact=True)
# The interpreter computes in NumPy, which has no bfloat16.
TOLERANCES = {
    torch.float32: 2e-6,
    torch.bfloat16 if ON_GPU else torch.float16: 8e-3 if ON_GPU else 1e-3,
}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)

# (tokens already cached, new tokens) for each span
DECODE_ROWS = [(0, 1), (31, 1), (32, 1), (301, 1)]
PREFILL_SPANS = [(0, 2), (0, 133), (64, 33), (77, 50)]
if ON_GPU:
    DECODE_ROWS += [(1023, 1), (5000, 1)]
    PREFILL_SPANS += [(0, 1500), (2100, 700)]


def on_device(tensor, dtype):
    return None if tensor is None else tensor.to(DEVICE, dtype, copy=True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@each_dtype
@pytest.mark.parametrize("width", [96, 4096])
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm(dtype, width, adds):
    residual, weight = rounded(5, width, dtype=dtype), rounded(width, dtype=dtype)
    update = rounded(5, width, dtype=dtype) if adds else None
    fused_residual = on_device(residual, dtype)
    actual = triton_backend.add_rms_norm(
        fused_residual, on_device(update, dtype), on_device(weight, dtype), 0.1
    )
    expected = reference_backend.add_rms_norm(residual, update, weight, 0.1)
    assert relative_error(actual, expected) < TOLERANCES[dtype]
    assert relative_error(fused_residual, residual) < TOLERANCES[dtype]


@each_dtype
@pytest.mark.parametrize("width", [160, 2500])
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_gate(dtype, width, activation):
    gate_up = rounded(3, 2 * width, dtype=dtype)
    actual = triton_backend.activate_and_mul(on_device(gate_up, dtype), activation)
    expected = reference_backend.activate_and_mul(gate_up, activation)
    assert relative_error(actual, expected) < TOLERANCES[dtype]


@each_dtype
@pytest.mark.parametrize("name", EXPERT_CASES)
def test_experts(dtype, name):
    case = experts_case(name, dtype)
    expected = case.run(reference_backend, dtype=torch.float32)
    assert relative_error(case.run(triton_backend, DEVICE), expected) < TOLERANCES[dtype]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of unwritten rows
@pytest.mark.parametrize("name", ["one-token", "biased"])
def test_the_experts_of_all_ranks_add_up_to_the_whole(name):
    case, shares = experts_case(name, torch.float32), (slice(0, 1), slice(1, 4), slice(4, None))
    total = sum(case.run(triton_backend, DEVICE, held=held) for held in shares)
    assert relative_error(total, case.run(reference_backend)) < TOLERANCES[torch.float32]


@each_dtype
def test_the_ranks_parts_are_added_in_order(dtype):
    parts = rounded(5, 3, 700, dtype=dtype)
    expected = (parts[0] + parts[1] + parts[2] + parts[3] + parts[4]).to(dtype)
    assert torch.equal(ordered_sum(parts.to(DEVICE, dtype)).cpu(), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of NaN
def test_a_token_of_nan_spoils_no_other_tokens_experts():
    case = experts_case("biased", torch.float32)
    expected = case.run(triton_backend, DEVICE)
    case.rows[3] = case.logits[3] = torch.nan
    actual = case.run(triton_backend, DEVICE)
    assert actual[3].isnan().all() and torch.equal(actual[4:], expected[4:])


def assert_attention_matches(case, batch, dtype, qk_norm=None, exact=True):
    rows = len(case.qkv)
    padding = torch.randn(len(batch.token_ids) - rows, case.qkv.shape[1])
    qkv = on_device(torch.cat((case.qkv, padding)), dtype)
    actual, actual_blocks = attend(TritonBackend(exact), case, batch, qkv, qk_norm)
    plain_batch = batch_of(case.spans, case.spec.block_size, CPU)
    expected, expected_blocks = attend(reference_backend, case, plain_batch, case.qkv, qk_norm)
    # Span by span, since the large outputs of short spans would hide an error in a long one.
    parts = (output.split(plain_batch.query_lens) for output in (actual[:rows], expected))
    for actual_part, expected_part in zip(*parts, strict=True):
        assert relative_error(actual_part, expected_part) < TOLERANCES[dtype]
    assert (actual_blocks - expected_blocks).abs().max() < 10 * TOLERANCES[dtype]
    assert actual[: max(rows, batch.shape.num_decodes)].isfinite().all()


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "qk_norm"),
    [(4, 1, 128, 32, False), (6, 2, 64, 16, True), (2, 2, 80, 24, True)],
)
@pytest.mark.slow
def test_attention_in_a_mixed_batch(dtype, heads, kv_heads, head_dim, block_size, qk_norm):
    case = attention_case(DECODE_ROWS + PREFILL_SPANS, heads, kv_heads, head_dim, block_size, dtype)
    norm = (torch.rand(2, head_dim) + 0.5).to(dtype).float() if qk_norm else None
    assert_attention_matches(case, batch_of(case.spans, block_size, DEVICE), dtype, norm)


@each_dtype
@pytest.mark.slow
def test_attention_under_fast_numerics(dtype):
    case = attention_case(DECODE_ROWS + PREFILL_SPANS, 4, 2, 32, 16, dtype)
    assert_attention_matches(case, batch_of(case.spans, 16, DEVICE, False), dtype, exact=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exact", "variant"), [(True, {}), (False, {}), (True, ATTENTION_VARIANTS["window-and-sinks"])]
)
def test_attention_of_short_chunks_of_long_prompts(exact, variant):
    """One has two tiles and crosses a segment's end. The batch is padded as for a graph."""
    spans, dtype = [(40, 1), (700, 131), (0, 3), (MIN_SPLIT_KEYS, 2)], list(TOLERANCES)[exact]
    case = attention_case(spans, 6, 2, 48, 24, dtype, **variant)
    builder = BatchBuilder(case.spans, 24, exact)
    assert builder.shape.num_tile_splits
    shape = BatchShape(*(size and size + 7 for size in builder.shape))
    assert_attention_matches(case, builder.upload(shape, DEVICE), dtype, exact=exact)


@each_dtype
def test_attention_for_a_model_that_rotates_by_itself(dtype):
    case = attention_case([(31, 1), (20, 9)], 4, 2, 16, 16, dtype, rotates=False)
    assert_attention_matches(case, batch_of(case.spans, 16, DEVICE), dtype)


def test_each_head_of_a_block_is_one_piece_of_memory():
    cache = KVCache(KVCacheSpec(3, 2, 4, 8, torch.float32), 2, CPU)
    for layer in cache.layers:
        layer[1, 0], layer[1, 1] = 1, 2
    assert cache.blocks.unique_consecutive().tolist() == [0, 1, 2]
    assert cache.blocks[1].nbytes == cache.spec.block_bytes


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of NaN
def test_a_value_that_overflows_spoils_no_earlier_token():
    dtype = list(TOLERANCES)[1]
    case = attention_case([(130, 20)], 4, 2, 16, 128, dtype)
    batch = batch_of(case.spans, 128, DEVICE)
    assert_attention_matches(case, batch, dtype)
    case.qkv[12, -1] = torch.inf
    output, _ = attend(TritonBackend(True), case, batch, on_device(case.qkv, dtype), None)
    assert output.isfinite().all(dim=1).tolist() == [True] * 12 + [False] * 8


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("variant", ATTENTION_VARIANTS.values(), ids=ATTENTION_VARIANTS)
def test_attention_with_a_window(variant, exact):
    """The blocks far before a window hold NaN, so they must not be read."""
    spans, dtype = [(5, 1), (290, 1), (900, 1), (0, 80), (730, 70)], list(TOLERANCES)[exact]
    case = attention_case(spans, 4, 2, 16, 32, dtype, **variant)
    batch = batch_of(case.spans, 32, DEVICE, exact)
    assert_attention_matches(case, batch, dtype, exact=exact)
    for span in case.spans:
        case.blocks[span.block_table[: max(span.start - 140, 0) // 32]] = torch.nan
    output, _ = attend(TritonBackend(exact), case, batch, on_device(case.qkv, dtype), None)
    assert output.isfinite().all()


@each_dtype
@pytest.mark.parametrize("prefills", [[], [(77, 50)]], ids=["decodes", "mixed"])
@pytest.mark.slow
def test_padding_rows_of_a_graph_store_nothing(dtype, prefills):
    case = attention_case(DECODE_ROWS + prefills, 4, 2, 16, 32, dtype)
    builder = BatchBuilder(case.spans, 32, exact=True)
    shape = BatchShape(*(size and size + 7 for size in builder.shape))
    assert_attention_matches(case, builder.upload(shape, DEVICE), dtype)


@each_dtype
@pytest.mark.parametrize(
    ("num_rows", "outputs", "inputs", "biased"),
    [(1, 37, 96, True), (1, 8, 2500, False), (20, 130, 200, False), (70, 65, 64, True)],
)
def test_matmul(dtype, num_rows, outputs, inputs, biased):
    rows, weight = rounded(num_rows, inputs, dtype=dtype), rounded(outputs, inputs, dtype=dtype)
    bias = rounded(outputs, dtype=dtype) if biased else None
    actual = matmul(*(on_device(each, dtype) for each in (rows, weight, bias)))
    expected = torch.nn.functional.linear(rows, weight, bias)
    assert relative_error(actual, expected) < TOLERANCES[dtype]


@each_dtype
@pytest.mark.parametrize(("outputs", "inputs", "biased"), [(37, 96, True), (8, 2500, False)])
def test_matrix_vector(dtype, outputs, inputs, biased):
    row, weight = rounded(1, inputs, dtype=dtype), rounded(outputs, inputs, dtype=dtype)
    bias = rounded(outputs, dtype=dtype) if biased else None
    actual = matrix_vector(*(on_device(each, dtype) for each in (row, weight, bias)))
    assert relative_error(actual, torch.nn.functional.linear(row, weight, bias)) < TOLERANCES[dtype]


@each_dtype
def test_log_softmax(dtype):
    logits = rounded(3, 9001, dtype=dtype) * 4
    actual = log_softmax(on_device(logits, dtype))
    assert relative_error(actual, logits.double().log_softmax(dim=1)) < 1e-6


@each_dtype
def test_bisection_keeps_the_tokens_that_a_sort_keeps(dtype):
    width = 9000
    limits = torch.tensor(
        [[1, width, 0.9, 0], [0.5, 40, 1, 0], [2, 300, 0.5, 0], [1, width, 1, 0], [1, 50, 0.01, 0]]
        * 2
    )
    logits = rounded(len(limits), width, dtype=dtype) * 4
    logits[5:] = -logits[5:].abs()
    logits[5:, 20:] = -torch.inf  # fewer are left than top_k asks for
    floors = threshold.least_kept_logit(on_device(logits, dtype), limits.to(DEVICE)).cpu()
    assert torch.equal(logits >= floors, logits >= least_kept_logit(logits, limits))


def test_gumbel_noise_is_the_cpu_noise():
    keys = [noise_key(seed, 0, 5) for seed in range(4)]
    expected = torch.randn(4, 5000)
    actual = expected.to(DEVICE, copy=True)
    gumbel.add_gumbel_noise(actual, torch.from_numpy(np.array(keys, np.int32)).to(DEVICE))
    add_gumbel_noise(expected, keys)
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt_oss"])
@pytest.mark.slow
def test_whole_model(tmp_path, family):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    folder = save_named_model(tmp_path, family, **shape)
    prompts = random_prompts([1, 17, 45], VOCAB_SIZE)
    actual = paged_logits(decoder_for(folder, DEVICE.type, backend=triton_backend), prompts)
    expected = paged_logits(decoder_for(folder, backend=reference_backend), prompts, seed=1)
    assert relative_error(torch.cat(actual), torch.cat(expected)) < 1e-5
