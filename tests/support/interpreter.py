"""A fixture for the tests that run kernels in Triton's interpreter when there is no GPU."""

import dataclasses

import pytest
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
