"""Each kernel against the plain float32 path: on a GPU, or else in Triton's interpreter."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from baton.engines.builtin.executor.batch import Batch, Span, pack
from baton.engines.builtin.kernels import gumbel, threshold
from baton.engines.builtin.kernels.matrix_vector import matrix_vector
from baton.engines.builtin.layers import torch_backend as plain_ops
from baton.engines.builtin.layers import triton_backend as fused_ops
from baton.engines.builtin.models.decoder import Decoder
from baton.engines.builtin.sampling.noise import add_gumbel_noise, noise_key
from baton.engines.builtin.sampling.sampler import least_kept_logit
from tests.support.paged import (
    decoder_for,
    paged_logits,
    random_prompts,
    relative_error,
    scattered_tables,
)
from tests.support.tiny_models import VOCAB_SIZE, save_tiny_model

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
CPU = torch.device("cpu")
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


def rounded(*shape, dtype):
    """Random float32 values that `dtype` holds exactly."""
    return torch.randn(shape).to(dtype).float()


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
    actual = fused_ops.add_rms_norm(
        fused_residual, on_device(update, dtype), on_device(weight, dtype), 0.1
    )
    expected = plain_ops.add_rms_norm(residual, update, weight, 0.1)
    assert relative_error(actual, expected) < TOLERANCES[dtype]
    assert relative_error(fused_residual, residual) < TOLERANCES[dtype]


@each_dtype
@pytest.mark.parametrize("width", [160, 2500])
def test_silu_gate(dtype, width):
    gate_up = rounded(3, 2 * width, dtype=dtype)
    actual = fused_ops.silu_and_mul(on_device(gate_up, dtype))
    assert relative_error(actual, plain_ops.silu_and_mul(gate_up)) < TOLERANCES[dtype]


def attention_case(spans, heads, kv_heads, head_dim, block_size, dtype):
    tables, num_blocks = scattered_tables([cached + new for cached, new in spans], block_size)
    angles = torch.rand(max(map(sum, spans)), head_dim // 2) * 6
    return SimpleNamespace(
        config=SimpleNamespace(heads=heads, kv_heads=kv_heads, head_dim=head_dim, norm_epsilon=0.1),
        rope=torch.cat((angles.cos(), angles.sin()), dim=1),
        spans=[
            Span([0] * new, cached, table)
            for (cached, new), table in zip(spans, tables, strict=True)
        ],
        cache=rounded(num_blocks, 2, 2, kv_heads, block_size, head_dim, dtype=dtype),
        qkv=rounded(sum(new for _, new in spans), (heads + 2 * kv_heads) * head_dim, dtype=dtype),
    )


def assert_attention_matches(case, batch, dtype, qk_norm=None):
    rows, cache = len(case.qkv), on_device(case.cache, dtype)
    padding = torch.randn(len(batch.token_ids) - rows, case.qkv.shape[1])
    attend = fused_ops.attention(case.config, case.rope.to(DEVICE), cache, batch)
    actual = attend(1, on_device(torch.cat((case.qkv, padding)), dtype), on_device(qk_norm, dtype))
    plain_batch = Batch.of(case.spans, case.cache.shape[4], CPU)
    expected = plain_ops.attention(case.config, case.rope, case.cache, plain_batch)(
        1, case.qkv, qk_norm
    )
    # Span by span, since the large outputs of short spans would hide an error in a long one.
    parts = (each.split(plain_batch.query_lens) for each in (actual[:rows], expected))
    for actual_part, expected_part in zip(*parts, strict=True):
        assert relative_error(actual_part, expected_part) < TOLERANCES[dtype]
    assert (cache.float().cpu() - case.cache).abs().max() < 10 * TOLERANCES[dtype]
    assert actual.isfinite().all()


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "qk_norm"),
    [(4, 1, 128, 32, False), (6, 2, 64, 16, True), (2, 2, 80, 24, True)],
)
@pytest.mark.slow
def test_attention_in_a_mixed_batch(dtype, heads, kv_heads, head_dim, block_size, qk_norm):
    case = attention_case(DECODE_ROWS + PREFILL_SPANS, heads, kv_heads, head_dim, block_size, dtype)
    norm = (torch.rand(2, head_dim) + 0.5).to(dtype).float() if qk_norm else None
    assert_attention_matches(case, Batch.of(case.spans, block_size, DEVICE), dtype, norm)


@each_dtype
@pytest.mark.parametrize("padding", [2, 7], ids=["small-batch", "large-batch"])
@pytest.mark.slow
def test_padding_rows_of_a_graph_store_nothing(dtype, padding):
    case = attention_case(DECODE_ROWS, 4, 2, 16, 32, dtype)
    packed = torch.from_numpy(pack(case.spans, 32, padding)).to(DEVICE)
    assert_attention_matches(case, Batch.view(packed, [1] * (len(DECODE_ROWS) + padding)), dtype)


@each_dtype
@pytest.mark.parametrize(("outputs", "inputs", "biased"), [(37, 96, True), (8, 2500, False)])
def test_matrix_vector(dtype, outputs, inputs, biased):
    row, weight = rounded(1, inputs, dtype=dtype), rounded(outputs, inputs, dtype=dtype)
    bias = rounded(outputs, dtype=dtype) if biased else None
    actual = matrix_vector(*(on_device(each, dtype) for each in (row, weight, bias)))
    assert relative_error(actual, torch.nn.functional.linear(row, weight, bias)) < TOLERANCES[dtype]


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


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_whole_model(tmp_path, family):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    folder = save_tiny_model(tmp_path, family, **shape)
    loaded = decoder_for(folder, DEVICE.type)
    prompts = random_prompts([1, 17, 45], VOCAB_SIZE)
    actual = paged_logits(Decoder(loaded.config, loaded.weights, fused_ops), prompts)
    expected = paged_logits(decoder_for(folder), prompts, seed=1)
    assert relative_error(torch.cat(actual), torch.cat(expected)) < 1e-5
