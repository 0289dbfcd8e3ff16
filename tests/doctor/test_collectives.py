"""The check of the collectives, with real ranks on the CPU."""

import re

import psutil
import pytest

from baton.doctor import checks, child
from baton.doctor.collectives import _fix, check_collectives
from baton.doctor.findings import failure
from baton.doctor.libraries import Gpu, Libraries
from baton.doctor.local_part import LocalPart
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.validation import validate_graph
from tests.support.plans import graph_of
from tests.support.processes import environment

FAULTY_RANKS = """
import sys
if "baton.doctor.collectives_child" in sys.orig_argv:
    import os, time
    from baton.engines.builtin.ranks import collectives
    is_last = int(sys.orig_argv[-4]) + 1 == int(sys.orig_argv[-3])
    {}
"""


@pytest.fixture
def run(tmp_path):
    """`fault` is a line that each rank runs first. No process may outlast the check."""

    async def check(size, fault="pass"):
        (tmp_path / "sitecustomize.py").write_text(FAULTY_RANKS.format(fault))
        before = set(psutil.Process().children(recursive=True))
        finding = await check_collectives(size, [], environment({"PYTHONPATH": tmp_path}))
        assert set(psutil.Process().children(recursive=True)) <= before
        return finding

    return check


@pytest.mark.slow
async def test_sound_ranks_pass_and_are_timed(run):
    finding = await run(3)
    assert finding.status == "ok", finding
    figures = r"3 ranks on gloo sum in rank order: (\d+) microseconds .*, ([\d.]+) GB/s for 8 MiB"
    assert int(re.fullmatch(figures, finding.text)[1]) > 0


@pytest.mark.slow
async def test_a_sum_in_another_order_and_a_lost_broadcast_fail(run):
    reverse = (
        "add = collectives._sum_in_order; collectives._sum_in_order = lambda p: add(p.flip(0))"
    )
    finding = await run(3, f"{reverse}; collectives.Collectives.broadcast = lambda *_: None")
    assert finding.status == "failed"
    assert finding.text == "3 ranks on gloo gave wrong results for: sum, broadcast"


@pytest.mark.slow
async def test_a_rank_that_dies_is_named(run):
    finding = await run(2, "is_last and os._exit(7)")
    assert finding.status == "failed" and "/dev/shm" in finding.fix
    assert "rank 1: the process ended with status 7" in finding.text


async def test_ranks_that_hang_are_ended(run, monkeypatch):
    monkeypatch.setattr(child, "_CHILD_SECONDS", 1)
    finding = await run(2, "time.sleep(60)")
    assert finding.status == "failed" and "no answer within 1 s" in finding.text


@pytest.mark.parametrize(
    ("gpus", "group", "status"),
    [
        ("3", None, "note"),
        ("357", None, "warning"),
        ("357", "gpus: 2, args: {engine: trtllm}", "warning"),
        ("357", "gpus: 2", "failed"),
        ("357", "gpus: 1", "warning"),
        ("357", "gpus: 0", "note"),
    ],
)
def test_all_gpus_are_tried_and_a_graph_fails_only_if_it_needs_them(
    monkeypatch, gpus, group, status
):
    async def broken(size, visible, _):
        assert (size, visible) == (3, ["3", "5", "7"])
        return failure("ranks", "broken", "mend it")

    monkeypatch.setattr(checks, "check_collectives", broken)
    part = None
    if group:
        graph = graph_of(f"workers: {{w: {{role: aggregated, {group}}}}}")
        part = LocalPart.of(validate_graph(graph, None, {}), None)
    libraries = Libraries(cuda="13.0", gpus=(Gpu("H100", 2**30),) * len(gpus))
    assert checks.check_ranks(part, Hardware(1, tuple(gpus)), libraries, {}).status == status


def test_the_advice_names_only_variables_that_could_be_the_cause():
    advice = _fix("", {"NCCL_VERSION": "2", "NCCL_SOCKET_IFNAME": "eth0", "NCCL_ALGO": "tree"})
    assert advice.startswith("try without NCCL_ALGO; ") and "--shm-size" in advice
