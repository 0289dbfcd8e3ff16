"""Runs the checks of TensorRT-LLM until it ends or a signal stops it."""

import asyncio
import os
import signal
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from baton.doctor.findings import Finding
from baton.doctor.trtllm.checks import CheckRunner
from baton.doctor.trtllm.graphs import TRANSFER_VARIABLE, Deadlines
from baton.doctor.trtllm.report import report
from baton.runtime.lifecycle import first_of, stop_event
from baton.settings.redaction import redact
from baton.settings.schema.flags import parse
from baton.settings.worker import WorkerSettings


class Result(NamedTuple):
    findings: list[Finding]
    report: dict[str, Any]
    was_interrupted: bool


def check_trtllm(model: str, start_seconds: float, show: Callable[[Finding], None]) -> Result:
    deadlines = Deadlines(start_seconds)
    given = parse(WorkerSettings, [], {TRANSFER_VARIABLE: os.environ.get(TRANSFER_VARIABLE, "")})
    if given.kv_transfer_timeout_seconds:
        deadlines = replace(deadlines, transfer=given.kv_transfer_timeout_seconds)
    runner = CheckRunner(
        model, deadlines, lambda finding: show(Finding(**redact(asdict(finding), os.environ)))
    )
    was_interrupted = asyncio.run(_run(runner))
    return Result(runner.findings, report(runner, os.environ), was_interrupted)


async def _run(runner: CheckRunner) -> bool:
    stop = stop_event()
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, stop.set)
    await first_of(stop.wait(), runner.run())
    return stop.is_set()
