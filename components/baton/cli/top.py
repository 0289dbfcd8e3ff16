"""Watch a running graph: its traffic, and each worker's requests, cache and speed."""

import argparse
import sys
from pathlib import Path

from baton.errors import BatonError
from baton.graph.control.process_table import running_state_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--once", action="store_true", help="print one frame, as into a pipe")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="print one frame, and draw it too")
    parser.add_argument(
        "--interval", type=float, default=1, metavar="SECONDS", help="between readings (default: 1)"
    )


def run(arguments: argparse.Namespace) -> None:
    if not 0.1 <= arguments.interval <= 60:
        raise BatonError(f"--interval: expected 0.1 to 60 seconds, got {arguments.interval:g}")
    state_dir = running_state_dir(arguments.state_dir)

    from baton.top.watch import print_once, watch  # would slow down every other command

    if arguments.once or arguments.svg or not sys.stdout.isatty():
        print_once(state_dir, arguments.interval, arguments.svg)
    else:
        watch(state_dir, arguments.interval)
