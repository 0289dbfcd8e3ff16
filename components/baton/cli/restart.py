"""Replace a worker, a frontend or a whole group, while the graph goes on serving."""

import argparse
import shlex
import sys

from baton.graph.apply.source import read_source
from baton.graph.control.client import call_leader
from baton.graph.control.nodes import is_supervised
from baton.graph.control.process_table import running_state_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "group",
        metavar="NAME",
        help="a group under `workers`, `frontend`, or one worker or frontend in `baton ps`",
    )


def run(arguments: argparse.Namespace) -> None:
    state_dir = running_state_dir(arguments.state_dir, is_supervised)
    if (source := read_source(state_dir)) and source.has_changed():
        print(
            f"Warning: {source.path} has changed, and a restart keeps the settings that are "
            f"running; `baton apply {shlex.quote(source.path)}` takes the new ones",
            file=sys.stderr,
        )
    names = call_leader(state_dir, "restart", {"group": arguments.group})["restarted"]
    print(f"{arguments.group}: restarted {', '.join(names) or 'nothing, as it has no workers'}")
