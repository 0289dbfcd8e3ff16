"""A mixture of experts in four kernels: route, two grouped products, and a weighted sum.

An assignment is one token's choice of one expert, numbered `token * top_k + rank`. An expert lists
its assignments in whatever order they come. That changes no bit, since a row's product adds along
its inputs in order, as in `matmul`, and a token's experts are added by rank.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.arithmetic import ceil_div, next_power_of_2
from baton.engines.builtin.kernels.elementwise import activated
from baton.engines.builtin.kernels.launch import launch_options, limits, wait_for_inputs
from baton.engines.builtin.kernels.matmul import multiply, scaled
from baton.engines.builtin.kernels.quantize import operands
from baton.engines.builtin.layers.activation import Activation
from baton.engines.builtin.layers.fp8 import BLOCK_SIZE, Weight
from baton.engines.builtin.layers.moe import ExpertWeights, Routing


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


TILINGS = (
    Tiling(8, 64, 128, 4, 3),
    Tiling(16, 128, 128, 4, 3),
    Tiling(32, 128, 64, 4, 4),
    Tiling(64, 256, 64, 4, 4),
    Tiling(128, 256, 64, 8, 4),
)
_FLOAT32_TILING = Tiling(16, 32, 32, 4, 4)
_MAX_OUTPUTS = 256  # whose sums fit in a program's registers
_SMALLEST_TILE_ROWS = 2  # up to this many for each expert, few tiles have to fill the GPU
_SUM_TILE = 1024


def fused_experts(
    weights: ExpertWeights,
    routing: Routing,
    activation: Activation,
    hidden_states: torch.Tensor,
    logits: torch.Tensor,
) -> torch.Tensor:
    """No size depends on the routing, so the host does not wait and a graph can hold it."""
    (num_tokens, width), (num_experts, top_k, normalize) = hidden_states.shape, routing
    options, expert_tile = launch_options(logits.device), next_power_of_2(num_experts)
    num_assignments, num_held = num_tokens * top_k, weights.down.shape[0]
    first, end = weights.first_expert, weights.first_expert + num_held
    counts = logits.new_zeros(num_experts, dtype=torch.int32)
    assignments = counts.new_empty(num_experts, num_tokens)
    shares = logits.new_empty(num_assignments, dtype=torch.float32)
    _route[(num_tokens,)](
        logits, counts, assignments, shares, num_tokens, num_experts, expert_tile, top_k, normalize,
        first, end, num_warps=1, **options,
    )  # fmt: skip
    counts, assignments = counts[first:end], assignments[first:end]

    def product(
        rows: torch.Tensor, weight: Weight, bias: torch.Tensor | None, gated: bool
    ) -> torch.Tensor:
        parts = 2 if gated else 1
        num_outputs, num_inputs = weight.shape[1] // parts, weight.shape[2]
        result = rows.new_empty(num_assignments, num_outputs)
        rows, weight, *scales, num_blocks = operands(rows, weight)
        # Each block of inputs has a sum of its own too.
        num_sums = parts * min(num_blocks, 2)
        tiling = _choose_tiling(num_assignments / num_experts, rows.itemsize, num_sums)
        # Each expert that has an assignment may leave its last tile partly empty.
        max_tiles = min(num_assignments, num_assignments // tiling.rows + num_held)
        stage_bytes = (tiling.rows + parts * tiling.outputs) * tiling.inputs * rows.itemsize
        if 2 * stage_bytes > limits(rows.device).shared_memory:  # loads would not overlap products
            tiling = tiling._replace(outputs=tiling.outputs // 2)
            stage_bytes -= parts * tiling.outputs * tiling.inputs * rows.itemsize
        _grouped_matmul[(ceil_div(num_outputs, tiling.outputs), max_tiles)](
            rows, weight, *scales, bias, counts, assignments, result, num_tokens,
            num_held, next_power_of_2(num_held), top_k, num_outputs, num_inputs, num_blocks,
            gated, *activation, tiling.rows, tiling.outputs, tiling.inputs,
            num_warps=tiling.warps,
            num_stages=min(limits(rows.device).shared_memory // stage_bytes, tiling.stages),
            **options,
        )  # fmt: skip
        return result

    inner = product(hidden_states, weights.gate_up, weights.gate_up_bias, gated=True)
    terms = product(inner, weights.down, weights.down_bias, gated=False)
    output = torch.empty_like(hidden_states)
    _weighted_sum[(num_tokens, ceil_div(width, _SUM_TILE))](
        terms, shares, output, top_k, width, _SUM_TILE, **options
    )
    return output


def _choose_tiling(rows_per_expert: float, itemsize: int, sums_per_output: int) -> Tiling:
    """The smallest that holds most experts' rows, since a second tile reads the weight again."""
    if itemsize == 4:
        return _FLOAT32_TILING
    tiling = TILINGS[0]
    # Under 16 rows Triton multiplies FP8 with another instruction, which gives other bits.
    if rows_per_expert > _SMALLEST_TILE_ROWS or itemsize == 1:
        fitting = (each for each in TILINGS[1:] if rows_per_expert * 1.5 <= each.rows)
        tiling = next(fitting, TILINGS[-1])
    return tiling._replace(
        outputs=min(tiling.outputs, _MAX_OUTPUTS // sums_per_output),
        inputs=BLOCK_SIZE if itemsize == 1 else tiling.inputs,
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _route(
    logits: tl.tensor,
    counts: tl.tensor,
    assignments: tl.tensor,
    shares: tl.tensor,
    num_tokens: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    FIRST_HELD: tl.constexpr,
    END_HELD: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """One program for each token."""
    wait_for_inputs(EARLY_LAUNCH)
    token, experts = tl.program_id(0), tl.arange(0, EXPERT_TILE)
    exists = experts < NUM_EXPERTS
    row = tl.load(logits + token * NUM_EXPERTS + experts, exists, -float("inf")).to(tl.float32)
    # A row of NaN, as padding may have, must still choose that many different experts.
    keys = tl.where(row == row, row, -float("inf"))
    ranks = tl.full((EXPERT_TILE,), TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        free = exists & (ranks == TOP_K)
        highest = tl.max(tl.where(free, keys, -float("inf")))
        first = tl.min(tl.where(free & (keys == highest), experts, EXPERT_TILE))
        ranks = tl.where(experts == first, rank, ranks)
    chosen = ranks < TOP_K
    weights = tl.exp(row - tl.max(keys))
    if NORMALIZE:
        weights = tl.where(chosen, weights, 0.0)
    numbers = token * TOP_K + ranks
    is_held = (experts >= FIRST_HELD) & (experts < END_HELD)
    tl.store(shares + numbers, tl.where(is_held, weights / tl.sum(weights), 0.0), chosen)
    places = tl.atomic_add(counts + experts, 1, chosen, sem="relaxed")
    tl.store(assignments + experts * num_tokens + places, numbers, chosen)


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["assignments"])
def _grouped_matmul(
    rows: tl.tensor,
    weight: tl.tensor,
    row_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    assignments: tl.tensor,
    result: tl.tensor,
    num_tokens: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    GATED: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """The result has a row for each assignment. So has `rows`, or if GATED, for each token."""
    wait_for_inputs(EARLY_LAUNCH)
    tile, experts = tl.program_id(1), tl.arange(0, EXPERT_TILE)
    tile_counts = tl.cdiv(tl.load(counts + experts, experts < NUM_EXPERTS, 0), ROW_TILE)
    is_before = tl.cumsum(tile_counts) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= NUM_EXPERTS:
        return
    first_place = (tile - tl.sum(tl.where(is_before, tile_counts, 0))) * ROW_TILE
    places = first_place + tl.arange(0, ROW_TILE)
    used = places < tl.load(counts + expert)
    numbers = tl.load(assignments + expert * num_tokens + places, used, 0).to(tl.int64)

    outputs = tl.program_id(0) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    weight_rows = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + outputs % OUTPUTS
    columns = tl.arange(0, INPUT_TILE)[None, :]
    row_indices = (numbers // TOP_K if GATED else numbers)[:, None]
    row_ptrs = rows + row_indices * INPUTS + columns
    weight_ptrs = weight + weight_rows[:, None] * INPUTS + columns
    # The fastest instructions want 64 rows in their left operand, which only the weight may have.
    TRANSPOSED: tl.constexpr = ROW_TILE < 64
    if TRANSPOSED:
        acc = tl.zeros((OUTPUT_TILE, ROW_TILE), tl.float32)
    else:
        acc = tl.zeros((ROW_TILE, OUTPUT_TILE), tl.float32)
    up, up_rows = acc, weight_rows + OUTPUTS
    for start in range(0, INPUTS, INPUT_TILE):
        mask = columns < (INPUT_TILE if INPUTS % INPUT_TILE == 0 else INPUTS - start)
        row_tile, block = tl.load(row_ptrs + start, mask, 0.0), start // INPUT_TILE
        weights = tl.load(weight_ptrs + start, mask, 0.0)
        acc = multiply(
            row_tile, weights, acc, weight_scales, weight_rows, block, NUM_BLOCKS, TRANSPOSED
        )
        if GATED:
            weights = tl.load(weight_ptrs + OUTPUTS * INPUTS + start, mask, 0.0)
            up = multiply(
                row_tile, weights, up, weight_scales, up_rows, block, NUM_BLOCKS, TRANSPOSED
            )
    if TRANSPOSED:
        acc, up = tl.trans(acc), tl.trans(up)
    if row_scales is not None:
        factors = tl.load(row_scales + row_indices)
        acc = scaled(acc, factors, weight_scales, weight_rows, NUM_BLOCKS)
        if GATED:
            up = scaled(up, factors, weight_scales, up_rows, NUM_BLOCKS)
    if bias is not None:
        acc += tl.load(bias + weight_rows).to(tl.float32)[None, :]
        if GATED:
            up += tl.load(bias + up_rows).to(tl.float32)[None, :]
    if GATED:
        acc = activated(acc, up, SLOPE, CUBIC, OFFSET, LIMIT)
    result_ptrs = result + numbers[:, None] * OUTPUTS + outputs[None, :]
    tl.store(result_ptrs, acc, used[:, None] & (outputs < OUTPUTS)[None, :])


@triton.jit
def _weighted_sum(
    terms: tl.tensor,
    shares: tl.tensor,
    output: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for rank in tl.static_range(TOP_K):
        number = token * TOP_K + rank
        term = tl.load(terms + number * WIDTH + columns, columns < WIDTH, 0.0)
        share = tl.load(shares + number)
        # Nothing has written the term of an expert that another rank holds.
        total += tl.where(share == 0, 0.0, term.to(tl.float32) * share)
    tl.store(output + token * WIDTH + columns, total, columns < WIDTH)
