"""Runs the checks of TensorRT-LLM, and gathers the report that `--json` prints."""

import asyncio
import os
import platform
import signal
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from baton.doctor.findings import Finding
from baton.doctor.trtllm.checks import CheckRunner
from baton.doctor.trtllm.graphs import TRANSFER_VARIABLE, Deadlines
from baton.doctor.versions import installed
from baton.runtime.lifecycle import first_of, stop_event
from baton.runtime.process import output_lines
from baton.settings.redaction import redact
from baton.settings.schema.flags import parse
from baton.settings.worker import WorkerSettings

_PACKAGES = (
    *("baton-llm", "tensorrt-llm", "ai-dynamo-runtime", "nixl", "torch", "transformers"),
    *("tokenizers", "numpy", "llguidance", "mpi4py"),
)
_VARIABLES = (
    *("CUDA_", "LD_LIBRARY_PATH", "NCCL_", "NIXL_", "OMPI_", "OPAL_", "PMIX_", "PYTORCH_"),
    *("TLLM_", "TRTLLM_", "UCX_"),
)
_GPU_FIELDS = ("index", "name", "memory.total", "memory.used", "driver_version")
_COMMAND_SECONDS = 10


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
    return Result(runner.findings, _report(runner, os.environ), was_interrupted)


async def _run(runner: CheckRunner) -> bool:
    stop = stop_event()
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, stop.set)
    await first_of(stop.wait(), runner.run())
    return stop.is_set()


def _report(runner: CheckRunner, environ: Mapping[str, str]) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "system": platform.platform()}
    packages = {name: installed(name) for name in _PACKAGES}
    packages["tensorrt-llm"] = runner.installation.version or packages["tensorrt-llm"]
    query = ["nvidia-smi", f"--query-gpu={','.join(_GPU_FIELDS)}", "--format=csv,noheader"]
    gpus = output_lines(query, _COMMAND_SECONDS)
    mpi = output_lines(["mpirun", "-V"], _COMMAND_SECONDS)
    whole = {
        "versions": versions | packages | {"mpi": mpi[0] if mpi else None},
        "gpus": [dict(zip(_GPU_FIELDS, line.split(", "), strict=False)) for line in gpus],
        "model": runner.model,
        "deadlines": asdict(runner.deadlines),
        "environment": {
            name: environ[name] for name in sorted(environ) if name.startswith(_VARIABLES)
        },
        "findings": [asdict(finding) for finding in runner.findings],
        "graphs": {
            name: {"graph": record.graph, "workers": record.workers, "log": list(record.log)}
            for name, record in runner.records.items()
        },
    }
    return dict(redact(whole, environ))
