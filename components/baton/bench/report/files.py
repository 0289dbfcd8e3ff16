"""A benchmark's JSON file, which also says on what and when it was measured."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import psutil

from baton.errors import BatonError
from baton.graph.plan.hardware import find_hardware
from baton.runtime.process import output_lines

VERSION = 1  # rises when a field goes or changes its meaning

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_PACKAGES = ("baton-llm", "ai-dynamo-runtime", "nixl", "torch", "transformers", "tensorrt-llm")


def check_outputs(json: Path | None, plot: Path | None, inputs: Mapping[str, Path | None]) -> None:
    """`inputs` are the files that the run reads, by flag."""
    if plot and plot.suffix.lower() not in _PLOT_FORMATS:
        raise BatonError(f"the name after --plot must end in one of {', '.join(_PLOT_FORMATS)}")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise BatonError("--plot needs matplotlib; pip install 'baton-llm[plot]'")
    paths = [path.resolve() for path in (*inputs.values(), json, plot) if path]
    if len(set(paths)) < len(paths):
        raise BatonError(f"{', '.join(inputs)}, --json and --plot must name different files")
    check_writable(json)
    check_writable(plot)


def check_writable(path: Path | None) -> None:
    """Call it before the run, so that no result is lost after it."""
    if path is None:
        return
    with writing(path):
        if path.exists():
            path.open("ab").close()
        else:
            path.touch()
            path.resolve().unlink()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatonError(f"cannot write {path}: {error.strerror}") from None


def write_json(path: Path, kind: str, content: dict[str, Any], version: int = VERSION) -> None:
    document = {
        "format": kind,
        "version": version,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": _hardware(),
        "software": _software(),
        **content,
    }
    with writing(path):
        path.write_bytes(msgspec.json.encode(document, enc_hook=str) + b"\n")


def json_settings(values: Mapping[str, object]) -> dict[str, object]:
    """Leave out the flags that are not set, and the function that argparse holds for a command."""
    return {key: value for key, value in values.items() if not (value is None or callable(value))}


def cpu_threads() -> int:
    """As many threads as the worker of a one-worker graph gets."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return int(chosen) if chosen.isdecimal() and int(chosen) else find_hardware(os.environ).cores


def _hardware() -> dict[str, Any]:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": name[1] if name else platform.machine(),
        "cores": find_hardware(os.environ).cores,
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": _gpus(),
    }


def _gpus() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    return output_lines(query, seconds=30)


def _software() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
