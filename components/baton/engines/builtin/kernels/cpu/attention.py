"""Paged attention. A query is one head of one token, and has one lane of a vector for its scores.

Queries never mix, and each takes its keys in tiles at fixed positions. So a query gets the same
bits in a decode, where only the heads of one token share a vector, as in any chunk of a prefill.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache, KVStrides
from baton.engines.builtin.kernels.cpu.launch import Kernel
from baton.engines.builtin.kernels.cpu.program import Index, Pointer, Program
from baton.engines.builtin.kernels.cpu.target import TARGET
from baton.engines.builtin.kernels.cpu.values import Value
from baton.engines.builtin.layers.attention import Attention

KEY_TILE = 48
_NO_MAX = -1e30  # being finite, it lets keys that are all masked change no bit
_SUM_REGISTERS = 12  # enough sums at once to keep the multipliers busy
_SUM_QUERIES = 3 if TARGET.registers > 16 else 4  # their sums leave registers for a value


class QueryTiles(NamedTuple):
    """Pieces of work, each of which is done once for each KV head."""

    width: int  # the most queries in one
    # A sequence's queries are numbered by token, then by head within the group of one KV head.
    rows: torch.Tensor  # (first token, first position, table start, first query, end query)


def tile_queries(batch: Batch, group_size: int) -> list[QueryTiles]:
    """Those of the decodes, and those of the prefills, which fill wider vectors."""
    by_width: dict[int, list[tuple[int, ...]]] = {}
    first_token = 0
    for query_len, seq_len, table_start in zip(
        batch.query_lens, batch.seq_lens, batch.block_table_starts, strict=True
    ):
        num_queries = query_len * group_size
        width = min(group_size, TARGET.lanes) if query_len == 1 else 2 * TARGET.lanes
        by_width.setdefault(width, []).extend(
            (first_token, seq_len - query_len, table_start, first, min(first + width, num_queries))
            for first in reversed(range(0, num_queries, width))  # the last see the most keys
        )
        first_token += query_len
    return [
        QueryTiles(width, torch.from_numpy(np.array(rows, np.int64)))
        for width, rows in by_width.items()
    ]


def attention(
    layer: Attention, q: torch.Tensor, cache: KVCache, batch: Batch, tiles: list[QueryTiles]
) -> torch.Tensor:
    output = q.new_empty(q.shape)
    for width, rows in tiles:
        _attention(
            len(rows) * layer.num_kv_heads,
            *(q, q.stride(0), cache.layers[layer.layer_index], batch.block_tables, rows),
            *(layer.sinks, layer.kv_scales, output),
            num_heads=layer.num_heads,
            num_kv_heads=layer.num_kv_heads,
            head_size=layer.head_size,
            block_size=cache.spec.block_size,
            strides=cache.strides,
            scale=layer.scale,
            soft_cap=layer.soft_cap,
            window=layer.window,
            width=width,
        )
    return output


class _OnlineSoftmax:
    """The weighted sum of values for each query, built up a tile of keys at a time."""

    def __init__(self, program: Program, head_size: int, width: int) -> None:
        self.lanes = lanes = max(width, TARGET.lanes)
        self._program, self._head_size, self._width = program, head_size, width
        self._at_once = _SUM_REGISTERS * TARGET.lanes // lanes
        self.queries = program.scratch(head_size * lanes)  # [dim, lane]
        self.positions = program.scratch(lanes)  # float32 counts to 2**24 exactly
        self._sums = program.scratch(width * head_size)  # [query, dim]
        self._factors = program.scratch(lanes)
        self._scores = program.scratch(KEY_TILE * lanes)  # [key, lane]
        self._maximum = program.variable(program.full(_NO_MAX, lanes))
        self._total = program.variable(program.full(0, lanes))
        for query in program.range(0, width):
            (self._sums + query * head_size).store(program.full(0, head_size))

    def start_with(self, sinks: Value) -> None:
        """Each lane's sink is one more key, with that score and a value of zero."""
        self._maximum.value, self._total.value = sinks, self._program.full(1, self.lanes)

    def score(self, keys: Pointer, count: Value, soft_cap: float | None) -> None:
        """It rounds `count` up, and no one reads the scores past it."""
        program, lanes = self._program, self.lanes
        for first in program.range(0, count, self._at_once):
            dots = [program.variable(program.full(0, lanes)) for _ in range(self._at_once)]
            for dim in program.range(0, self._head_size):
                queries = (self.queries + dim * lanes).load(lanes)
                for index, dot in enumerate(dots):
                    key = (keys + first * self._head_size + dim + index * self._head_size).load()
                    dot.value = queries.multiply_add(key, dot.value)
            for index, dot in enumerate(dots):
                score = dot.value if soft_cap is None else (dot.value / soft_cap).tanh() * soft_cap
                (self._scores + (first + index) * lanes).store(score)

    def add(self, values: Pointer, first_position: Value, count: Value, window: int | None) -> None:
        """A key that a lane may not see has a weight of 0 there, and changes no bit."""
        program, lanes = self._program, self.lanes
        previous = self._maximum.value
        for key in program.range(0, count):
            scores = self._scores + key * lanes
            distance = self.positions.load(lanes) - (first_position + key).to_float()
            masked = scores.load(lanes).where(distance > -1, -math.inf)
            if window is not None:
                masked = masked.where(distance < window, -math.inf)
            scores.store(masked)
            self._maximum.value = self._maximum.value.at_least(masked)
        rescale = (previous - self._maximum.value).exp()
        self._total.value *= rescale
        for key in program.range(0, count):
            scores = self._scores + key * lanes
            weights = (scores.load(lanes) - self._maximum.value).exp()
            scores.store(weights)
            self._total.value += weights
        self._factors.store(rescale)
        self._add_values(values, count)

    def _add_values(self, values: Pointer, count: Value) -> None:
        """Here a vector runs along the head, so that a decode's few queries fill it too."""
        program, lanes = self._program, TARGET.lanes
        for start, size in program.pieces(self._head_size, _SUM_REGISTERS // _SUM_QUERIES * lanes):
            columns = [(start + dim, min(lanes, size - dim)) for dim in range(0, size, lanes)]
            for first, num_queries in program.pieces(self._width, _SUM_QUERIES):
                self._add_block(values, count, [first + row for row in range(num_queries)], columns)

    def _add_block(
        self, values: Pointer, count: Value, queries: list[Index], columns: list[tuple[Index, int]]
    ) -> None:
        """Each sum has a register: that of a query, and of a column's first dimension and size."""
        program, head_size = self._program, self._head_size
        places = [
            (self._sums + query * head_size + dim, query, dim, size)
            for query in queries
            for dim, size in columns
        ]
        sums = [
            program.variable(address.load(size) * (self._factors + query).load())
            for address, query, _, size in places
        ]
        for key in program.range(0, count):
            for total, (_, query, dim, size) in zip(sums, places, strict=True):
                value = (values + key * head_size + dim).load(size)
                weight = (self._scores + key * self.lanes + query).load()
                total.value = value.multiply_add(weight, total.value)
        for total, (address, *_) in zip(sums, places, strict=True):
            address.store(total.value)

    def output(self, query: Value) -> Value:
        self._factors.store(self._total.value)
        sums = (self._sums + query * self._head_size).load(self._head_size)
        return sums / (self._factors + query).load()


@Kernel
def _attention(
    program: Program,
    q: Pointer,
    q_stride: Value,
    cache: Pointer,
    block_tables: Pointer,
    tiles: Pointer,
    sinks: Pointer | None,
    kv_scales: Pointer | None,
    output: Pointer,
    *,
    num_heads: int,
    num_kv_heads: int,
    head_size: int,
    block_size: int,
    strides: KVStrides,
    scale: float,
    soft_cap: float | None,
    window: int | None,
    width: int,
) -> None:
    group_size, kv_head = num_heads // num_kv_heads, program.id % num_kv_heads
    first_token, first_position, table_start, first_query, end_query = (
        (tiles + program.id // num_kv_heads * 5 + column).load() for column in range(5)
    )
    softmax = _OnlineSoftmax(program, head_size, width)
    lanes = softmax.lanes
    rows = program.scratch(KEY_TILE * head_size)  # a tile's keys, and then its values

    def head_of(tensor: Pointer, token_stride: Value | int, query: Value) -> Pointer:
        token, head = first_token + query // group_size, kv_head * group_size + query % group_size
        return tensor + token * token_stride + head * head_size

    def gather(half: int, start: Value, count: Value) -> None:
        source = cache + kv_head * strides.head + half * strides.value
        for row in program.range(0, count):
            block = (block_tables + table_start + (start + row) // block_size).load()
            offset = block * strides.block + (start + row) % block_size * strides.position
            vector = (source + offset).load(head_size)
            if kv_scales is not None:
                vector *= (kv_scales + half * num_kv_heads + kv_head).load()
            (rows + row * head_size).store(vector)

    lane_sinks = program.scratch(lanes)
    for lane in program.range(0, lanes):
        query = (first_query + lane).at_most(end_query - 1)  # spare lanes repeat the last
        (softmax.positions + lane).store((first_position + query // group_size).to_float())
        if sinks is not None:
            (lane_sinks + lane).store((sinks + kv_head * group_size + query % group_size).load())
        head = head_of(q, q_stride, query)
        for dim in program.range(0, head_size):
            (softmax.queries + dim * lanes + lane).store((head + dim).load() * scale)
    if sinks is not None:
        softmax.start_with(lane_sinks.load(lanes))
    first_key: Index = 0
    if window is not None:
        first_visible = (first_position + first_query // group_size + 1 - window).at_least(0)
        first_key = first_visible // KEY_TILE * KEY_TILE
    num_keys = first_position + (end_query - 1) // group_size + 1
    for start in program.range(first_key, num_keys, KEY_TILE):
        count = (num_keys - start).at_most(KEY_TILE)
        gather(0, start, count)
        softmax.score(rows, count, soft_cap)
        gather(1, start, count)
        softmax.add(rows, start, count, window)
    for query in program.range(0, end_query - first_query):
        head_of(output, num_heads * head_size, first_query + query).store(softmax.output(query))
