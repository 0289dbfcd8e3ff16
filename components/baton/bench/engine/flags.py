"""The flags of `baton bench engine`, and their defaults by device. Quick to import."""

import argparse
from typing import Any

from baton.bench import flags
from baton.bench.workloads.synthetic import LengthRange

_DEFAULTS: dict[str, dict[str, Any]] = {
    "cuda": {
        "batch": [1, 16, 64],
        "context": [128, 1024],
        "steps": 64,
        "prompts": 48,
        "prompt_tokens": [500, 4000],
        "chunk": [64, 256, 512, 1024, 2048, 4096, 8000, 16000],
    },
    "cpu": {
        "batch": [1, 16],
        "context": [32, 256],
        "steps": 32,
        "prompts": 8,
        "prompt_tokens": [100, 800],
        "chunk": [16, 64, 256, 496, 1500],
    },
}
_BASELINE_CASES = {
    "cuda": [(64, LengthRange(1024, 1024), LengthRange(128, 128))],
    "cpu": [
        (1, LengthRange(32, 32), LengthRange(128, 128)),
        (16, LengthRange(16, 200), LengthRange(16, 128)),
    ],
}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, text: str, **options: Any) -> None:
        cuda, cpu = (_DEFAULTS[device][flag.replace("-", "_")] for device in ("cuda", "cpu"))
        text += f" (GPU: {cuda}, CPU: {cpu})"
        parser.add_argument(f"--{flag}", default=None, help=text, **options)

    flags.add_shared_flags(parser, needs_model=True)
    parser.add_argument(
        "--tensor-parallel-size",
        type=flags.whole(1, 1024),
        default=1,
        metavar="N",
        help="time one rank's share of N, on one device and without the collectives",
    )
    add("batch", "requests in a decode step", type=flags.count, nargs="+")
    add("context", "tokens before decoding", type=flags.tokens, nargs="+")
    add("steps", "decode steps to average", type=flags.count)
    add("prompts", "prompts to prefill", type=flags.count)
    add("prompt-tokens", "their lengths", type=flags.tokens, nargs=2, metavar=("LOW", "HIGH"))
    add("chunk", "prompts to time alone and beside streams", type=flags.tokens, nargs="+")
    parser.add_argument(
        "--greedy-only", action="store_true", default=False, help="leave out top-p decode steps"
    )
    parser.add_argument(
        "--generate",
        type=flags.lengths,
        nargs=3,
        action="append",
        default=None,
        metavar=("BATCH", "INPUT", "OUTPUT"),
        help="time whole requests sent at once, such as 16 16-200 128; --peer has default ones",
    )
    parser.add_argument(
        "--rounds", type=flags.count, default=2, help="runs of each --generate; the best counts"
    )
    parser.add_argument(
        "--no-floors", action="store_true", default=False, help="leave out the device's floors"
    )


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    shared = (
        "model",
        "shape",
        "dtype",
        "quantization",
        "kv_cache_dtype",
        "numerics",
        "device",
        "peer",
    )
    names = (*shared, *_DEFAULTS["cpu"], "generate", "rounds", "tensor_parallel_size")
    return {name: getattr(arguments, name) for name in names}


def largest_batch(arguments: argparse.Namespace) -> int:
    """The engine needs it before its device is known, so it covers both devices' defaults."""
    batches = [batch.high for batch, _, _ in arguments.generate or ()]
    if arguments.peer and not batches:
        batches = [batch for cases in _BASELINE_CASES.values() for batch, _, _ in cases]
    return int(max([*batches, *(arguments.batch or _DEFAULTS["cuda"]["batch"])]))


def fill_defaults(arguments: argparse.Namespace, device: str) -> None:
    for name, value in _DEFAULTS[device].items():
        setattr(arguments, name, getattr(arguments, name) or value)
    given = [(batch.high, *lengths) for batch, *lengths in arguments.generate or ()]
    arguments.generate = given or (_BASELINE_CASES[device] if arguments.peer else [])
