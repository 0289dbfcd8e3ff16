"""Fixtures for the tests that run kernels in Triton's interpreter when there is no GPU."""

import dataclasses

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Spares it two kinds of work that take most of its time, and change no result."""
    builder = interpreter.interpreter_builder
    # It checks each integer operation for overflow, and then drops the outcome.
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)

    # It redirects `triton.language` again at each call within a kernel. Once a launch is enough.
    patched = {}
    launch, patch = interpreter.GridExecutor.__call__, interpreter._patch_lang

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)


@pytest.fixture(autouse=True)
def fp8_as_on_a_gpu(monkeypatch):
    """The interpreter's own conversions neither saturate nor round to the nearest."""
    convert = interpreter._convert_float

    def convert_fp8(array, source, target, rounding):
        if source == tl.float8e4nv:
            values = torch.from_numpy(np.array(array)).view(torch.float8_e4m3fn).float()
            return values.numpy().astype(interpreter._get_np_dtype(target))
        if target == tl.float8e4nv:
            values = torch.from_numpy(np.array(array, np.float32)).clamp(-448, 448)
            return values.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return convert(array, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", convert_fp8)
