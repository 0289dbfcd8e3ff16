"""The JSON that `baton doctor --engine trtllm --json` gives, to attach to a bug."""

import contextlib
import platform
import subprocess
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from baton.doctor.trtllm.checks import CheckRunner
from baton.doctor.versions import installed
from baton.settings.redaction import redact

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


def report(runner: CheckRunner, environ: Mapping[str, str]) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "system": platform.platform()}
    packages = {name: installed(name) for name in _PACKAGES}
    packages["tensorrt-llm"] = runner.installation.version or packages["tensorrt-llm"]
    gpus = _output("nvidia-smi", f"--query-gpu={','.join(_GPU_FIELDS)}", "--format=csv,noheader")
    whole = {
        "versions": versions | packages | {"mpi": next(iter(_output("mpirun", "-V")), None)},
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


def _output(*command: str) -> list[str]:
    """Its lines; none if the program is missing or fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=True,
            timeout=_COMMAND_SECONDS,
        ).stdout.splitlines()
    return []
