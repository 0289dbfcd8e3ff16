"""Replace the workers of a group one at a time, while the graph goes on serving."""

import argparse

from baton.graph.control.client import call_leader
from baton.graph.control.nodes import is_supervised
from baton.graph.control.process_table import running_state_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("group", metavar="GROUP", help="a group under the graph's `workers`")


def run(arguments: argparse.Namespace) -> None:
    state_dir = running_state_dir(arguments.state_dir, is_supervised)
    names = call_leader(state_dir, "restart", {"group": arguments.group})["restarted"]
    print(f"{arguments.group}: restarted {', '.join(names) or 'nothing, as it has no workers'}")
