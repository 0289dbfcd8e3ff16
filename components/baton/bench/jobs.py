"""A benchmark's jobs that need torch. Each runs in a child process, which never outlives it."""

import argparse
import asyncio
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Self, TypeVar

import msgspec

from baton.bench.report.outcome import Outcome
from baton.bench.workloads.workload import Workload
from baton.errors import BatonError
from baton.runtime.lifecycle import exit_status, first_of
from baton.runtime.process import Log, running_module

_POLL_SECONDS = 0.25
_JOB, _RESULTS = "job.json", "results.jsonl"

Job = TypeVar("Job")
Result = TypeVar("Result")


class ModelOptions(msgspec.Struct, frozen=True):
    """The built-in engine's options of the same names."""

    model: str
    revision: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    load_format: str = "auto"
    numerics: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"

    @classmethod
    def from_flags(cls, arguments: argparse.Namespace, model: str) -> Self:
        device, dtype = arguments.device or "auto", arguments.dtype or "auto"
        load_format = "dummy" if arguments.shape else "auto"
        fp8 = arguments.quantization, arguments.kv_cache_dtype or "auto"
        return cls(model, None, device, dtype, load_format, arguments.numerics or "auto", *fp8)


class BaselineJob(msgspec.Struct, frozen=True):
    module: ClassVar[str] = "baton.bench.baseline"
    model_options: ModelOptions
    rounds: list[Workload]  # each has a clock of its own
    prompt_seed: int
    tokenizer: str | None = None


class BaselineResult(msgspec.Struct, frozen=True):
    round: int
    outcome: Outcome


class RooflineJob(msgspec.Struct, frozen=True):
    module: ClassVar[str] = "baton.bench.engine.roofline"
    model_options: ModelOptions
    batches: list[int]
    prefill_tokens: int
    tensor_parallel_size: int = 1


class Roofline(msgspec.Struct, frozen=True):
    copy_bytes_per_second: float  # read and written
    weight_bytes: int  # of the matrices that one step reads
    weights_read_ms: float
    products_ms: dict[int, float]  # by batch size
    prefill_tokens: int
    prefill_tokens_per_second: float
    method: str


async def run_job(
    job: BaselineJob | RooflineJob,
    result_type: type[Result],
    record: Callable[[Result], None],
    threads: int,
    log: Log = lambda _: None,
) -> None:
    """Run the job's module, which calls `serve_job`. Its end frees its memory and threads."""
    with tempfile.TemporaryDirectory(prefix="baton-bench-") as folder:
        Path(folder, _JOB).write_bytes(msgspec.json.encode(job))
        with Path(folder, _RESULTS).open("w+b") as results:
            rest = b""

            def collect() -> None:
                nonlocal rest
                *lines, rest = (rest + results.read()).split(b"\n")
                for line in lines:
                    record(msgspec.json.decode(line, type=result_type))

            async def keep_collecting() -> None:
                while True:
                    await asyncio.sleep(_POLL_SECONDS)
                    collect()

            env = os.environ | {"OMP_NUM_THREADS": str(threads)}
            async with running_module(job.module, [folder], env, log) as process:
                try:
                    await first_of(process.wait(), keep_collecting())
                finally:
                    collect()
                if await process.wait():
                    raise BatonError(f"{job.module} {await process.cause()}")


def serve_job(job_type: type[Job], work: Callable[[Job, Callable[[object], None]], None]) -> int:
    """The child's side of `run_job`. `work` gets the job, and a function that takes each result."""
    folder = Path(sys.argv[1])
    job = msgspec.json.decode((folder / _JOB).read_bytes(), type=job_type)
    with (folder / _RESULTS).open("ab", buffering=0) as results:

        def emit(result: object) -> None:
            results.write(msgspec.json.encode(result) + b"\n")

        return exit_status(lambda: work(job, emit))
