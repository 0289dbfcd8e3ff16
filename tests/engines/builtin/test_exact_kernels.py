"""A token gets the same bits from every kernel and tiling: on a GPU, or in Triton's interpreter."""

import itertools
import random

import numpy as np
import pytest
import torch

from baton.engines.builtin.executor import attention_plan
from baton.engines.builtin.executor.batch import BatchBuilder
from baton.engines.builtin.executor.cuda_graphs import graph_shapes
from baton.engines.builtin.executor.kv_cache import KVCache, KVCacheSpec
from baton.engines.builtin.executor.padding import padded_size, padded_sizes
from baton.engines.builtin.kernels import widened_cache
from baton.engines.builtin.layers.attention import Attention
from baton.engines.builtin.layers.fp8 import FP8
from baton.engines.builtin.layers.triton_backend import TritonBackend
from tests.support.interpreter import fp8_as_on_a_gpu, quick_interpreter  # noqa: F401
from tests.support.kernel_cases import ATTENTION_VARIANTS, experts_case, fp8_weight, with_variant
from tests.support.paged import batch_of, scattered_tables, scheduled

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = [torch.bfloat16, torch.float16, torch.float32] if ON_GPU else [torch.float32]
HEADS, KV_HEADS, HEAD_SIZE = (12, 2, 128) if ON_GPU else (2, 1, 32)
LENGTH = 3000 if ON_GPU else 300


@pytest.fixture(autouse=True)
def _products_in_order(monkeypatch):
    """The interpreter leaves a product to BLAS, whose order follows the shape. A GPU's does not."""
    if ON_GPU:
        return
    from triton.runtime import interpreter

    def floats(handle):
        is_fp8 = handle.data.dtype == np.uint8
        values = torch.tensor(handle.data)
        return (values.view(FP8) if is_fp8 else values).float().numpy()

    def dot(_, left, right, acc, *precision):
        terms = floats(left)[:, :, None] * floats(right)
        total = np.concatenate((acc.data[:, None], terms), axis=1).cumsum(axis=1)[:, -1]
        return interpreter.TensorHandle(total, acc.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


def attend_in_chunks(qkv, ends, block_size, exact, variant):
    """The output of each token. The decodes of other sequences share each step."""
    pick = random.Random(block_size)
    (table, *others), num_blocks = scattered_tables([LENGTH] * 3, block_size)
    dtype = FP8 if "kv_scales" in variant else qkv.dtype
    cache = KVCache(KVCacheSpec(1, KV_HEADS, HEAD_SIZE, block_size, dtype), num_blocks, DEVICE)
    layer, outputs = Attention(0, HEADS, KV_HEADS, HEAD_SIZE, HEAD_SIZE**-0.5), []
    layer = with_variant(layer, DEVICE, **variant)
    for start, end in itertools.pairwise([0, *ends]):
        beside = others[: pick.randrange(3)]
        spans = [scheduled([0], pick.randrange(LENGTH), each, block_size) for each in beside]
        spans.append(scheduled([0] * (end - start), start, table, block_size))
        batch = batch_of(spans, block_size, DEVICE, exact)
        rows = torch.cat((qkv[: len(beside)], qkv[start:end]))
        q, k, v = rows.split([HEADS * HEAD_SIZE, *[KV_HEADS * HEAD_SIZE] * 2], dim=1)
        output = layer(q, k, v, TritonBackend(exact).attention_context(cache, batch))
        outputs.append(output[len(beside) :])
    return torch.cat(outputs)


def whole_and_in_chunks(dtype, seed, exact, **variant):
    torch.manual_seed(seed)
    pick = random.Random(seed)
    qkv = torch.randn(LENGTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE).to(DEVICE, dtype)
    # Single tokens on both sides of a segment's end, and at random places.
    decodes = [255, 256, *pick.sample(range(LENGTH), 200 if ON_GPU else 2), LENGTH - 1]
    ends = sorted({*decodes, *(position + 1 for position in decodes)} - {0})
    chunked = attend_in_chunks(qkv, ends, (16, 24)[seed], exact, variant)
    return attend_in_chunks(qkv, [LENGTH], 32, exact, variant), chunked


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_attention_is_equal_whatever_the_chunks_the_batch_and_the_blocks(dtype, seed):
    assert torch.equal(*whole_and_in_chunks(dtype, seed, exact=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["window-and-cap", "window-and-sinks"])
def test_so_it_is_with_a_window(name):
    assert torch.equal(*whole_and_in_chunks(DTYPES[0], 1, exact=True, **ATTENTION_VARIANTS[name]))


@pytest.mark.slow
def test_so_it_is_with_a_cache_in_fp8(monkeypatch):
    """The whole and the longer chunks attend to a widened copy of the cache."""
    monkeypatch.setattr(widened_cache, "MIN_QUERIES", 40)
    monkeypatch.setattr(widened_cache, "COPY_BYTES", 2**23)
    scales = [[0.3] * KV_HEADS, [0.07] * KV_HEADS]
    assert torch.equal(*whole_and_in_chunks(DTYPES[0], 1, exact=True, kv_scales=scales))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "window-and-cap", "window-and-sinks", "fp8"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_chunk_gets_the_same_bits_when_its_keys_are_split(monkeypatch, dtype, name):
    """The chunk has two tiles, and a segment begins within the first."""
    torch.manual_seed(0)
    variants = {"plain": {}, "fp8": {"kv_scales": [[0.3] * KV_HEADS, [0.07] * KV_HEADS]}}
    start, size = (16_800, 200) if ON_GPU else (750, 130)
    layer = Attention(0, HEADS, KV_HEADS, HEAD_SIZE, HEAD_SIZE**-0.5)
    layer = with_variant(layer, DEVICE, **(variants | ATTENTION_VARIANTS)[name])
    (table,), num_blocks = scattered_tables([start + size], 32)
    spec = KVCacheSpec(1, KV_HEADS, HEAD_SIZE, 32, FP8 if name == "fp8" else dtype)
    cache = KVCache(spec, num_blocks, DEVICE)
    cache.blocks.copy_(torch.randn_like(cache.blocks, dtype=dtype))
    qkv = torch.randn(size, (HEADS + 2 * KV_HEADS) * HEAD_SIZE).to(DEVICE, dtype)

    def output(is_split):
        monkeypatch.setattr(attention_plan, "MIN_SPLIT_KEYS", 0 if is_split else 2**20)
        batch = batch_of([scheduled([0] * size, start, table, 32)], 32, DEVICE)
        assert bool(batch.shape.num_tile_splits) == is_split
        q, k, v = qkv.clone().split([HEADS * HEAD_SIZE, *[KV_HEADS * HEAD_SIZE] * 2], dim=1)
        return layer(q, k, v, TritonBackend(exact=True).attention_context(cache, batch))

    assert torch.equal(output(is_split=True), output(is_split=False))


@pytest.mark.parametrize(
    ("dtype", "context", "queries", "is_widened"),
    [
        (FP8, 1000, 1024, True),
        (FP8, 1025, 1024, False),
        (FP8, 0, 1023, False),
        (torch.bfloat16, 0, 1024, False),
    ],
)
def test_a_long_prefill_gets_a_widened_cache_if_it_fits(
    monkeypatch, dtype, context, queries, is_widened
):
    monkeypatch.setattr(widened_cache, "COPY_BYTES", 2048 * 2 * 32 * 2)
    cache, table = KVCache(KVCacheSpec(3, 1, 32, 32, dtype), 1, DEVICE), [0] * 999
    spans = [scheduled([0], 9000, table, 32), scheduled([0] * queries, context, table, 32)]
    copy = widened_cache.WidenedCache.if_faster(cache, batch_of(spans, 32, DEVICE), torch.bfloat16)
    assert (copy is not None) == is_widened


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_decodes_that_fill_the_gpu_get_the_bits_of_prefills(dtype):
    """Programs then share multiprocessors and take several splits each, which shows a race."""
    torch.manual_seed(0)
    count, length, layer = 300, 1100, Attention(0, 32, 8, 128, 128**-0.5)
    tables, num_blocks = scattered_tables([length] * count, 32)
    cache = KVCache(KVCacheSpec(1, 8, 128, 32, dtype), num_blocks, DEVICE)
    cache.blocks.copy_(torch.randn_like(cache.blocks, dtype=torch.bfloat16))
    qkv = torch.randn(count, 2, 48 * 128, device=DEVICE).bfloat16()

    def last_outputs(size):
        spans = [scheduled([0] * size, length - size, table, 32) for table in tables]
        context = TritonBackend(exact=True).attention_context(cache, batch_of(spans, 32, DEVICE))
        rows = qkv[:, -size:].flatten(0, 1).clone()
        return layer(*rows.split([4096, 1024, 1024], dim=1), context)[size - 1 :: size]

    assert torch.equal(last_outputs(2), last_outputs(1))


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [None, "rows", "blocks"])
@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else [torch.float16], ids=str)
def test_a_tokens_experts_give_the_same_bits_in_every_tiling(dtype, fp8):
    torch.manual_seed(0)
    sizes = (144, 32) if fp8 else ()
    case, backend = experts_case("crowded", dtype, *sizes, fp8=fp8), TritonBackend(exact=True)
    whole = case.run(backend, DEVICE)
    for tokens in (slice(7, 8), slice(2, 12), slice(2, 30), slice(2, 50)):
        assert torch.equal(case.run(backend, DEVICE, tokens=tokens), whole[tokens])


@pytest.mark.slow
def test_under_fast_numerics_it_is_only_close():
    whole, chunked = whole_and_in_chunks(DTYPES[0], 0, exact=False)
    assert not torch.equal(whole, chunked)
    torch.testing.assert_close(whole, chunked, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else [torch.float16, torch.float32], ids=str)
def test_a_rows_product_is_equal_in_every_tiling(dtype):
    torch.manual_seed(0)
    rows, weight = (torch.randn(size, 200).to(DEVICE, dtype) for size in (70, 72))
    linear = TritonBackend(exact=True).linear(weight, weight[:, 0].clone())
    whole = linear(rows)
    for count in (1, 17, 33):
        assert torch.equal(linear(rows[-count:]), whole[-count:])


@pytest.mark.parametrize("blocks", [False, True], ids=["rows", "blocks"])
def test_so_it_is_in_fp8(blocks):
    torch.manual_seed(0)
    dtype, (num_rows, width) = (
        (torch.bfloat16, (700, 4096)) if ON_GPU else (torch.float16, (70, 272))
    )
    rows = torch.randn(num_rows, width).to(DEVICE, dtype)
    linear = TritonBackend(exact=True).linear(fp8_weight(80, width, blocks=blocks)(DEVICE, dtype))
    whole = linear(rows)
    for count in (1, 17, 33, *((100, 129, 300) if ON_GPU else ())):
        assert torch.equal(linear(rows[-count:]), whole[-count:])


def test_under_fast_numerics_a_single_row_adds_in_another_order():
    torch.manual_seed(0)
    rows, weight = (torch.randn(size, 200).to(DEVICE) for size in (17, 72))
    linear = TritonBackend(exact=False).linear(weight)
    assert not torch.equal(linear(rows[-1:]), linear(rows)[-1:])


@pytest.mark.parametrize("exact", [True, False])
def test_splits_cover_each_decodes_keys_once_and_in_order(exact):
    pick = random.Random(0)
    for count in (1, 3, 300):
        seq_lens = np.array(
            [pick.choice([1, 256, 257, pick.randint(1, 2**20)]) for _ in range(count)]
        )
        splits, cu_splits = attention_plan.split_keys(seq_lens, seq_lens * 0, exact)
        in_order = splits[splits[:, 4].argsort()]
        for token, (first, last) in enumerate(itertools.pairwise(cu_splits)):
            tokens, _, starts, ends, _ = in_order[first:last].T
            assert set(tokens) == {token} and (starts < ends).all()
            assert [*starts, seq_lens[token]] == [0, *ends]


def test_padding_is_small_and_takes_few_sizes():
    sizes = padded_sizes(8192)
    assert {padded_size(rows) for rows in range(1, 8193)} == set(sizes) and len(sizes) < 100
    assert all(rows <= padded_size(rows) <= rows * 1.25 + 7 for rows in range(1, 8193))


@pytest.mark.parametrize(
    ("decodes", "prompts", "tokens"), [(1, [], 1), (17, [], 24), (0, [100], 128), (32, [800], 832)]
)
def test_usual_steps_have_a_graph_of_about_their_size(decodes, prompts, tokens):
    table = list(range(128))
    spans = [scheduled([0], 4000, table, 32)] * decodes
    spans += [scheduled([0] * length, 0, table, 32) for length in prompts]
    needed = BatchBuilder(spans, 32, exact=True).shape
    shape = next(shape for shape in graph_shapes(256, 8192) if shape.holds(needed))
    assert shape.num_tokens == tokens and shape.has_prefills == bool(prompts)


@pytest.mark.parametrize(
    ("decodes", "chunks", "tokens", "is_split"),
    [
        (0, [(16_000, 2)], 32, True),
        (7, [(8000, 100), (0, 20)], 128, True),
        (256, [(16_000, 256)], 512, True),
        (0, [(130_000, 128)], 128, True),
        (0, [(767, 100)], 128, False),
        (0, [(16_000, 257)], 288, False),
        (300, [(16_000, 256)], 576, False),
        (0, [(130_000, 256)], 256, False),
        (0, [(130_000, 2)] * 5, 32, False),
    ],
)
def test_few_queries_of_many_keys_are_split_if_a_graph_has_room(decodes, chunks, tokens, is_split):
    table = list(range(4096))
    spans = [scheduled([0], 4000, table, 32)] * decodes
    spans += [scheduled([0] * size, start, table, 32) for start, size in chunks]
    needed = BatchBuilder(spans, 32, exact=True).shape
    shape = next(shape for shape in graph_shapes(512, 8192) if shape.holds(needed))
    assert (shape.num_tokens, bool(shape.num_tile_splits)) == (tokens, is_split)
    assert bool(needed.num_query_tiles) != is_split
