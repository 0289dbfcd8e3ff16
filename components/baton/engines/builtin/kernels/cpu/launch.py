"""Compiles a kernel for its arguments' types, and runs it on as many threads as PyTorch uses."""

import ctypes
from collections.abc import Callable, Hashable
from typing import Any

import torch
from llvmlite import ir

from baton.engines.builtin.kernels.cpu.compiler import load
from baton.engines.builtin.kernels.cpu.program import POINTER, Pointer, Program
from baton.engines.builtin.kernels.cpu.threads import Team
from baton.engines.builtin.kernels.cpu.values import INT, Value

Argument = torch.Tensor | int | None

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_team = Team()


class Kernel:
    """A decorator for a function of a `Program`, its arguments and keyword constants.

    The function gets a tensor as a `Pointer`, and an integer as a `Value`. It checks no bounds.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._compiled: dict[Hashable, tuple[int, Any]] = {}

    def __call__(self, num_programs: int, *arguments: Argument, **constants: Hashable) -> None:
        words: list[int] = [0, num_programs]  # the first counts the programs that have been taken
        types: list[Any] = []
        for argument in arguments:
            if argument is None or isinstance(argument, int):
                words.append(argument or 0)
                types.append(type(argument))
            else:
                words.append(argument.data_ptr())
                types.append(argument.dtype)
        key = (*types, *constants.values())
        if key not in self._compiled:
            owner = load(self._trace(types, constants))
            self._compiled.setdefault(key, (owner.get_function_address("entry"), owner))
        address, _ = self._compiled[key]
        job = (ctypes.c_int64 * (len(words) + 1))(address, *words)
        if (num_threads := min(torch.get_num_threads(), num_programs)) > 1:
            _team.run(job, num_threads)
        else:
            _ENTRY(address)(job)

    def _trace(self, types: list[Any], constants: dict[str, Hashable]) -> str:
        """A function that takes programs until none is left, so a slow thread holds up no other."""
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [POINTER]), "entry")
        start, take, run, end = (function.append_basic_block() for _ in range(4))
        builder = ir.IRBuilder(start)
        words = Pointer(builder, function.args[0], torch.int64) + 1
        num_programs, *values = ((words + index).load() for index in range(1, len(types) + 2))
        arguments = [_argument(value, kind) for value, kind in zip(values, types, strict=True)]
        builder.branch(take)
        builder.position_at_end(take)
        program_id = Value(builder, builder.atomic_rmw("add", words.ir, INT(1), "monotonic"))
        builder.cbranch((program_id < num_programs).ir, run, end)
        builder.position_at_end(run)
        self._function(Program(builder, program_id), *arguments, **constants)
        builder.branch(take)
        builder.position_at_end(end)
        builder.ret_void()
        return str(function.module)


def _argument(word: Value, kind: Any) -> Pointer | Value | None:
    if isinstance(kind, torch.dtype):
        return Pointer(word.builder, word.cast("inttoptr", POINTER).ir, kind)
    return word if kind is int else None
