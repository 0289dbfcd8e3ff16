"""What the processes that load torch are asked, and what they answer."""

import argparse
from typing import Self

import msgspec

from baton.bench.report.outcome import Outcome
from baton.bench.workloads.workload import Workload

BASELINE_MODULE = "baton.bench.baseline"
ROOFLINE_MODULE = "baton.bench.engine.roofline"


class ModelOptions(msgspec.Struct, frozen=True):
    """The built-in engine's options of the same names."""

    model: str
    revision: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    load_format: str = "auto"

    @classmethod
    def from_flags(cls, arguments: argparse.Namespace, model: str) -> Self:
        device, dtype = arguments.device or "auto", arguments.dtype or "auto"
        return cls(model, None, device, dtype, "dummy" if arguments.shape else "auto")


class BaselineJob(msgspec.Struct, frozen=True):
    model_options: ModelOptions
    rounds: list[Workload]  # each has a clock of its own
    prompt_seed: int
    tokenizer: str | None = None


class BaselineResult(msgspec.Struct, frozen=True):
    round: int
    outcome: Outcome


class RooflineJob(msgspec.Struct, frozen=True):
    model_options: ModelOptions
    batches: list[int]
    prefill_tokens: int


class Roofline(msgspec.Struct, frozen=True):
    copy_bytes_per_second: float  # read and written
    weight_bytes: int  # of the matrices that one step reads
    weights_read_ms: float
    products_ms: dict[int, float]  # by batch size
    prefill_tokens: int
    prefill_tokens_per_second: float
    method: str
