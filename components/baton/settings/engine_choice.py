"""Which engine a worker runs, and why."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from baton.errors import BatonError
from baton.settings import trtllm_probe
from baton.settings.worker import WorkerSettings

EngineName = Literal["trtllm", "builtin"]

_PROBE_SECONDS = 300
_ABSENT = "is not installed"
_LAST_OUTPUT_CHARACTERS = 600


class _BuiltinOnly(NamedTuple):
    flag: str
    value: str | None  # None stands for any value that is given
    refusal: str


_BUILTIN_ONLY = {
    "numerics": _BuiltinOnly(
        "--numerics",
        "exact",
        "TensorRT-LLM's logprobs and tokens can change with the batch; "
        "use --engine builtin, or --numerics fast",
    ),
    "model_impl": _BuiltinOnly(
        "--model-impl",
        "transformers",
        "TensorRT-LLM runs only its own models; use --engine builtin",
    ),
    "quantization": _BuiltinOnly(
        "--quantization",
        "fp8",
        "TensorRT-LLM takes its quantization from the checkpoint; serve one that is in FP8 "
        "without the flag, or use --engine builtin",
    ),
    "max_pause_ms": _BuiltinOnly(
        "--max-pause-ms",
        None,
        "TensorRT-LLM does not size its steps by time; bound them with --max-num-tokens, "
        "or use --engine builtin",
    ),
}


class Installation(msgspec.Struct, frozen=True):
    """What the probe found out about TensorRT-LLM."""

    problem: str | None = None
    version: str = ""
    gpus: int = 0
    keywords: dict[str, Any] | None = None


class EngineChoice(NamedTuple):
    name: EngineName
    reason: str
    keywords: dict[str, Any] | None = None  # those of the installed TensorRT-LLM
    import_failure: str | None = None  # why `auto` passed over a TensorRT-LLM that is installed


def builtin_reason(settings: WorkerSettings) -> str | None:
    """Why these settings mean the built-in engine on any machine, if they do."""
    if settings.engine == "builtin":
        return "--engine asks for it"
    if settings.engine == "auto" and settings.device == "cpu":
        return "--device is cpu, and TensorRT-LLM needs a GPU"
    if settings.engine == "auto" and (asked := _builtin_only(settings)):
        return f"{asked.flag} is {asked.value}, which TensorRT-LLM does not offer"
    return None


def check_engine_suits_settings(settings: WorkerSettings) -> None:
    if settings.engine == "trtllm" and (asked := _builtin_only(settings)):
        raise BatonError(f"{asked.flag} {asked.value}: {asked.refusal}")


def _builtin_only(settings: WorkerSettings) -> _BuiltinOnly | None:
    """The first such setting, with the value that it was given."""
    for name, each in _BUILTIN_ONLY.items():
        value = getattr(settings, name)
        if value is not None and each.value in (None, value):
            return each._replace(value=str(value).removesuffix(".0"))
    return None


def choose_engine(settings: WorkerSettings, environ: Mapping[str, str]) -> EngineChoice:
    check_engine_suits_settings(settings)  # before the probe, which can take minutes
    if reason := builtin_reason(settings):
        return EngineChoice("builtin", reason)
    found = probe(environ)
    if settings.engine == "trtllm":
        if found.problem and not settings.dry_run:
            remedy = "repair its installation"
            if found.problem == _ABSENT:
                remedy = "install it with `pip install 'baton-llm[trtllm]'`"
            raise BatonError(
                f"--engine trtllm: TensorRT-LLM {found.problem}; {remedy}, or use --engine builtin"
            )
        return EngineChoice("trtllm", "--engine asks for it", found.keywords)
    if found.problem:
        failure = f"TensorRT-LLM is installed, but it {found.problem}"
        reason = f"TensorRT-LLM {found.problem}"
        return EngineChoice("builtin", reason, None, None if found.problem == _ABSENT else failure)
    if not found.gpus:
        return EngineChoice("builtin", "TensorRT-LLM is installed, but no GPU is visible")
    reason = f"TensorRT-LLM {found.version} imports, and a GPU is visible"
    return EngineChoice("trtllm", reason, found.keywords)


def probe(environ: Mapping[str, str]) -> Installation:
    """Ask a child process: the import starts CUDA and MPI, and a broken one can crash."""
    if not _is_installed():
        return Installation(_ABSENT)
    try:
        child = subprocess.run(
            [sys.executable, "-m", trtllm_probe.__name__],
            env={**environ, "PYTHONPATH": os.pathsep.join(sys.path), "TRTLLM_NO_USAGE_STATS": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Installation(f"did not import within {_PROBE_SECONDS} seconds")
    for line in child.stdout.splitlines():
        if line.startswith(trtllm_probe.MARK):
            return msgspec.json.decode(line.removeprefix(trtllm_probe.MARK), type=Installation)
    problem = f"ends its process on import, with status {child.returncode}"
    last_output = " ".join(child.stderr.split())[-_LAST_OUTPUT_CHARACTERS:]
    return Installation(f"{problem}: {last_output}" if last_output else problem)


def _is_installed() -> bool:
    return "tensorrt_llm" in sys.modules or importlib.util.find_spec("tensorrt_llm") is not None
