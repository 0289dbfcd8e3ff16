"""The flags that `baton plan` and the map of winners share. Quick to import."""

import argparse
from pathlib import Path

from baton.bench import flags

_MAX_GPUS = 1024


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--step-times",
        required=True,
        nargs="+",
        metavar="FILE",
        help="from `baton bench engine --json`, one for each tensor-parallel size to try, or a "
        "shipped one: h200-llama-3.1-8b, h200-llama-3.1-8b-tp2, h200-llama-3.1-70b-tp2, -tp4 or "
        "-tp8, or h100-llama-3.1-8b, which has an earlier release's kernels",
    )
    count = flags.whole(1, _MAX_GPUS)
    parser.add_argument("--gpus", required=True, type=count, metavar="N", help="of all workers")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results there too")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf to draw")
    parser.add_argument(
        "--jobs", type=count, metavar="N", help="simulations at a time (default: one per core)"
    )


def add_worker_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("workers (default: as when the step times were measured)")
    for flag, nargs, text in (
        ("--prefill-workers", "+", "the ratios to try (default: all)"),
        ("--max-num-tokens", None, "the budget of a step, when split"),
        ("--unsplit-tokens", "+", "the budgets to try unsplit (default: halves of the measured)"),
        ("--max-batch-size", None, "the requests that a worker runs at once"),
        ("--num-kv-blocks", None, "the size of a worker's KV pool"),
    ):
        group.add_argument(flag, type=flags.count, nargs=nargs, metavar="N", help=text)
    group = parser.add_argument_group("links")
    for flag, default, unit, text, origin in (
        ("--link-speed", 50.0, "GB/S", "at which a rank pulls KV cache", "a port of 400 Gbit/s"),
        ("--collective-latency", 6.0, "US", "microseconds for a small collective", "NVLink"),
        ("--collective-speed", 370.0, "GB/S", "that a rank receives in a large one", "NVLink"),
    ):
        described = f"{text} (default: {default:g}, {origin})"
        group.add_argument(flag, type=flags.positive, default=default, metavar=unit, help=described)
