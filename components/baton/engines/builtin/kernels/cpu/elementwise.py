"""The residual addition with its RMS norm, the gated activation, and the soft cap."""

import torch

from baton.arithmetic import ceil_div
from baton.engines.builtin.kernels.cpu.launch import Kernel
from baton.engines.builtin.kernels.cpu.program import Pointer, Program
from baton.engines.builtin.kernels.cpu.values import Value
from baton.engines.builtin.layers.activation import Activation

PROGRAM_ROWS = 32  # fewer are not worth waking a thread for
_LANES = 32


def add_rms_norm(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    assert residual.is_contiguous()
    num_rows, size = residual.shape
    update = None if update is None else update.contiguous()
    output = torch.empty_like(residual)
    num_programs = ceil_div(num_rows, PROGRAM_ROWS)
    _add_rms_norm(num_programs, residual, update, weight, output, num_rows, size=size, eps=eps)
    return output


def activate_and_mul(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    num_rows, size = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(num_rows, size)
    num_programs, gate_up = ceil_div(num_rows, PROGRAM_ROWS), gate_up.contiguous()
    _activate_and_mul(num_programs, gate_up, output, num_rows, size=size, activation=activation)
    return output


def soft_cap(rows: torch.Tensor, cap: float) -> torch.Tensor:
    output = rows.new_empty(rows.shape)
    _soft_cap(len(rows), rows.contiguous(), output, size=rows.shape[1], cap=cap)
    return output


@Kernel
def _add_rms_norm(
    program: Program,
    residual: Pointer,
    update: Pointer | None,
    weight: Pointer,
    output: Pointer,
    num_rows: Value,
    *,
    size: int,
    eps: float,
) -> None:
    for row in program.share(num_rows, PROGRAM_ROWS):
        squares = program.variable(program.full(0))
        for column, lanes in program.pieces(size, _LANES):
            at = row * size + column
            if update is not None:
                (residual + at).store((residual + at).load(lanes) + (update + at).load(lanes))
            values = (residual + at).load(lanes)
            squares.value += (values * values).sum()
        scale = program.full(1) / (squares.value / size + eps).sqrt()
        for column, lanes in program.pieces(size, _LANES):
            at = row * size + column
            (output + at).store((residual + at).load(lanes) * scale * (weight + column).load(lanes))


@Kernel
def _activate_and_mul(
    program: Program,
    gate_up: Pointer,
    output: Pointer,
    num_rows: Value,
    *,
    size: int,
    activation: Activation,
) -> None:
    slope, cubic, offset, limit = activation
    for row in program.share(num_rows, PROGRAM_ROWS):
        for column, lanes in program.pieces(size, _LANES // 2):
            gate, up = ((gate_up + (row * 2 + half) * size + column).load(lanes) for half in (0, 1))
            if limit is not None:
                gate, up = gate.at_most(limit), up.at_most(limit).at_least(-limit)
            exponent = gate * (gate * gate * -cubic - slope) if cubic else gate * -slope
            (output + row * size + column).store(gate / (exponent.exp() + 1) * (up + offset))


@Kernel
def _soft_cap(program: Program, rows: Pointer, output: Pointer, *, size: int, cap: float) -> None:
    for column, lanes in program.pieces(size, _LANES // 2):
        at = program.id * size + column
        (output + at).store(((rows + at).load(lanes) / cap).tanh() * cap)
