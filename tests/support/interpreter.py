"""Fixtures for the tests that run kernels in Triton's interpreter when there is no GPU."""

import dataclasses

import pytest
from triton.runtime.interpreter import interpreter_builder


@pytest.fixture(autouse=True)
def no_overflow_checks(monkeypatch):
    """The interpreter spends most of its time on them, and then drops their results."""
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)
