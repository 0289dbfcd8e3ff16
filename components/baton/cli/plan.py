"""Simulate a workload on some GPUs: unsplit, at each ratio and size, and with the balancer."""

import argparse
from pathlib import Path

from baton.balance.settings import Rules
from baton.bench import flags
from baton.bench.workloads.flags import add_workload_flags
from baton.planner.flags import add_run_flags, add_worker_flags
from baton.settings.schema.setting import settings_of

_LIMITS = ("ttft", "itl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    parser.add_argument(
        "--write-graph", type=Path, metavar="FILE", help="a new file for the recommended layout"
    )
    parser.add_argument("--model", help="the Hugging Face name or folder that this graph serves")
    parser.add_argument(
        "--exact", action="store_true", help="schedule and cache every token; many times slower"
    )
    limits = parser.add_argument_group("limits")
    add_workload_flags(parser)
    add_worker_flags(parser)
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
