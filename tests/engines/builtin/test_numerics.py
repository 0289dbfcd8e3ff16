"""What an engine promises at its start. The CPU stands in for a GPU, with made-up kernels."""

import importlib.metadata
import logging
import platform
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from baton.contract import Numerics, StartError
from baton.engines.builtin import numerics
from baton.engines.builtin.executor import self_check
from baton.engines.builtin.layers.backend import backend_for
from baton.engines.builtin.models import loader
from tests.support.engines import BuiltinKit, answer, outcome, request, running


class InOrder:
    """Each token is computed from its own row alone, and each sum from left to right."""

    def __init__(self, exact):
        self.exact = exact

    def __getattr__(self, name):
        return getattr(backend_for(torch.device("cpu"), self.exact), name)

    def order(self, rows):
        return range(rows.shape[1])

    def linear(self, weight, bias=None):
        return lambda rows: sum(rows[:, k, None] * weight[:, k] for k in self.order(rows))

    def add_rms_norm(self, residual, update, weight, eps):
        if update is not None:
            residual += update
        return residual.clamp(-1, 1)

    def activate_and_mul(self, gate_up, activation):
        return torch.mul(*gate_up.chunk(2, dim=-1))

    def attention_context(self, cache, batch):
        return self

    def attend(self, layer, q, k, v):
        return q.clone()


class BackwardsForOneRow(InOrder):
    """Like a library that has another kernel for a decode step."""

    def order(self, rows):
        return super().order(rows)[:: -1 if len(rows) == 1 else 1]


class OffWhenSplit(InOrder):
    def attention_context(self, cache, batch):
        context = backend_for(torch.device("cpu"), self.exact).attention_context(cache, batch)
        factor = 1.0001 if batch.shape.num_tile_splits else 1
        return SimpleNamespace(attend=lambda *args: context.attend(*args) * factor)


@pytest.fixture
def start(tiny_model, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "baton")

    async def run(backend, *, checks_the_cpu=True, **options):
        monkeypatch.setattr(loader, "backend_for", lambda device, exact: backend(exact))
        if checks_the_cpu:
            monkeypatch.setattr(numerics, "_CHECKED_DEVICES", ("cpu",))
        async with running(BuiltinKit(tiny_model, **options).spec()) as client:
            [(tokens, _)] = outcome(await answer(client, request([5, 6, 7], 2)))
            assert len(tokens) == 2
            return client.info

    return run


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("options", [{}, {"numerics": "exact"}])
async def test_kernels_that_keep_their_order_are_exact(start, caplog, options):
    info = await start(InOrder, **options)
    assert info.numerics == Numerics(
        exact=True,
        device=f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})",
        dtype="float32",
        baton=importlib.metadata.version("baton-llm"),
        torch=torch.__version__,
        numpy=np.__version__,
    )
    assert "in float32 with exact numerics" in caplog.text
    assert warnings(caplog) == []


async def test_exact_does_not_start_on_kernels_that_change_their_order(start):
    with pytest.raises(StartError, match=r"other bits in chunks .*; use --numerics fast"):
        await start(BackwardsForOneRow, numerics="exact")


async def test_auto_serves_on_them_and_says_that_it_is_not_exact(start, caplog):
    info = await start(BackwardsForOneRow)
    assert (info.numerics.exact, info.numerics_mode) == (False, "fast")
    [warning] = warnings(caplog)
    assert "not exact" in warning and "other bits in chunks" in warning
    assert "with fast numerics" in caplog.text


@pytest.mark.parametrize(("kernels", "is_exact"), [(InOrder, True), (OffWhenSplit, False)])
async def test_chunks_whose_keys_are_split_are_checked_too(start, monkeypatch, kernels, is_exact):
    monkeypatch.setattr(self_check, "_SPLITTING_DEVICES", ("cpu",))
    assert (await start(kernels, block_size=24)).numerics.exact is is_exact


async def test_fast_promises_nothing_and_checks_nothing(start, caplog):
    assert (await start(BackwardsForOneRow, numerics="fast")).numerics.exact is False
    assert warnings(caplog) == []


async def test_a_cpu_is_not_checked(start):
    assert (await start(BackwardsForOneRow, checks_the_cpu=False)).numerics.exact is True
