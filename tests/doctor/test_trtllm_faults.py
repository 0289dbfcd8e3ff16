"""Each check of `baton doctor --engine trtllm` fails on an engine that has its fault.

Most share one graph, whose engines break and recover as a file tells them.
"""

import asyncio
import contextlib
import os
import re
from functools import partial
from unittest import mock

import pytest
import pytest_asyncio

from baton.doctor.trtllm.answer_checks import check_handoff, check_unsplit, greedy_answers
from baton.doctor.trtllm.checks import CheckRunner
from baton.doctor.trtllm.deployment import GraphRecord, deployed
from baton.doctor.trtllm.graphs import Deadlines
from baton.doctor.trtllm.shutdown_checks import check_draining, check_failover
from baton.doctor.trtllm.telemetry_checks import check_cancelling, check_kv_events, check_statistics
from tests.support.trtllm import CURRENT, fake_environment

pytestmark = pytest.mark.asyncio(loop_scope="module")

DEADLINES = Deadlines(start=120, transfer=2, answer=60, report=2)


def on_the_fake(faults):
    env = fake_environment(CURRENT) | {"FAKE_TRTLLM_FAULTS": str(faults)}
    return mock.patch.dict(os.environ, env, CUDA_VISIBLE_DEVICES="0,1")


def runner_of(model, deadlines=DEADLINES):
    return CheckRunner(model, deadlines, lambda _: None)


async def test_workers_that_do_not_start_fail_their_own_line(tmp_path, tiny_model):
    (tmp_path / "faults").write_text("no-transceiver no-second-rank")
    runner = runner_of(tiny_model)
    with on_the_fake(tmp_path / "faults"):
        await asyncio.gather(runner.serve_split(), runner.serve_on_two_ranks())
    findings = {finding.topic: finding for finding in runner.findings}
    for topic, cause in (("split", "Failed to create NIXL backend"), ("two-ranks", "NCCL error")):
        finding = findings.pop(topic)
        assert (finding.status, cause in finding.text) == ("failed", True), finding
    assert [finding.text for finding in findings.values()] == [
        "not tried, since `split` failed"
    ] * 6


async def test_a_start_has_a_deadline(tmp_path, tiny_model):
    (tmp_path / "faults").write_text("stuck-ranks")
    runner = runner_of(tiny_model, Deadlines(start=0.5))
    with on_the_fake(tmp_path / "faults"):
        await runner.serve_on_two_ranks()
    assert runner.findings[0].text == "the workers were not ready within 0.5 s"


class Split:
    def __init__(self, deployment, faults, reference):
        self.deployment, self.faults, self.reference = deployment, faults, reference

    async def line(self, topic, check, fault=""):
        runner = runner_of("")
        self.faults.write_text(fault)
        try:
            await runner.attempt(topic, partial(check, self.deployment))
        finally:
            self.faults.write_text("")
        return runner.findings[0]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def split(tmp_path_factory, tiny_model):
    faults = tmp_path_factory.mktemp("doctor") / "faults"
    faults.touch()
    async with contextlib.AsyncExitStack() as stack:
        with on_the_fake(faults):
            starting = deployed(tiny_model, {"prefill": {}, "decode": {}}, DEADLINES, GraphRecord())
            deployment = await stack.enter_async_context(starting)
        yield Split(deployment, faults, await greedy_answers(deployment))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("failed-pulls", "pulled 0 of 4 KV caches"),  # though every answer is right
        ("wrong-cache", "4 of 4 answers differ"),  # though every pull succeeds
    ],
)
async def test_a_handoff_must_be_pulled_and_right(split, fault, words):
    finding = await split.line("handoff", partial(check_handoff, reference=split.reference), fault)
    assert (finding.status, words in finding.text) == ("failed", True), finding


async def test_one_other_answer_passes_as_rounding(split):
    reference = ["another text", *split.reference[1:]]
    finding = await split.line("handoff", partial(check_handoff, reference=reference))
    assert (finding.status, "1 of 4 answers differ" in finding.text) == ("ok", True), finding


@pytest.mark.parametrize(
    ("topic", "check", "fault", "words"),
    [
        ("unsplit", partial(check_unsplit, reference=[]), "failed-prompts", "no kernel image"),
        ("kv-events", check_kv_events, "no-events", "did not hear of"),
        ("statistics", check_statistics, "no-statistics", "reported no step"),
        ("cancelling", check_cancelling, "no-abort", "its client had left"),
        # These two end the prefill worker, so they come last.
        ("draining", check_draining, "early-expiry", "pulled 0 of 1|left before decode had pulled"),
        ("failover", check_failover, "stuck-prompts", "not answered within 6 s"),
    ],
)
async def test_a_fault_fails_its_line(split, topic, check, fault, words):
    finding = await split.line(topic, check, fault)
    assert (finding.status, finding.topic) == ("failed", topic), finding
    assert re.search(words, finding.text)
    assert finding.fix
