"""Simulate a workload on a number of GPUs: unsplit, at each ratio, and with the balancer."""

import argparse
from pathlib import Path

from baton.balance.settings import Rules
from baton.bench import flags
from baton.bench.workloads.flags import add_workload_flags
from baton.settings.schema.setting import settings_of

_MAX_GPUS = 1024
_LIMITS = ("ttft", "itl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--step-times",
        required=True,
        metavar="FILE",
        help="from `baton bench engine --json`, or a shipped one: h100-llama-3.1-8b",
    )
    workers = flags.whole(1, _MAX_GPUS)
    parser.add_argument("--gpus", required=True, type=workers, metavar="N", help="one per worker")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results there too")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf to draw")
    parser.add_argument(
        "--jobs", type=workers, metavar="N", help="simulations at a time (default: one per core)"
    )
    parser.add_argument(
        "--exact", action="store_true", help="schedule and cache every token; many times slower"
    )
    limits = parser.add_argument_group("limits")
    add_workload_flags(parser)
    _add_layout_flags(parser)
    balancer = parser.add_argument_group("the balancer, as under `balance` in a graph")
    for setting in settings_of(Rules):
        is_limit = setting.name in _LIMITS
        text = setting.help if is_limit else f"{setting.help} (default: {setting.default:g})"
        group = limits if is_limit else balancer
        group.add_argument(setting.flag, required=is_limit, metavar=setting.placeholder, help=text)
    text = "A limit on a request's longest pause between tokens."
    limits.add_argument("--pause", type=flags.milliseconds, metavar="TIME", help=text)


def run(arguments: argparse.Namespace) -> None:
    from baton.planner import command  # it would slow down every other command

    command.run(arguments)


def _add_layout_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("workers (default: as when the step times were measured)")
    for flag, nargs, text in (
        ("--prefill-workers", "+", "the ratios to try (default: all)"),
        ("--max-num-tokens", None, "the budget of a step, when split"),
        ("--unsplit-tokens", "+", "the budgets to try unsplit (default: halves of the measured)"),
        ("--max-batch-size", None, "the requests that a worker runs at once"),
        ("--num-kv-blocks", None, "the size of a worker's KV pool"),
    ):
        group.add_argument(flag, type=flags.count, nargs=nargs, metavar="N", help=text)
    group.add_argument(
        "--link-speed",
        type=flags.positive,
        default=50.0,
        metavar="GB/S",
        help="at which a worker pulls KV cache (default: 50, a port of 400 Gbit/s)",
    )
