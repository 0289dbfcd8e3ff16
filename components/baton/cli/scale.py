"""Add workers to a group of a running graph, or drain some."""

import argparse

from baton.graph.control.client import call_leader
from baton.graph.control.nodes import is_supervised
from baton.graph.control.process_table import running_state_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("group", metavar="GROUP", help="a group under the graph's `workers`")
    parser.add_argument("replicas", type=int, metavar="N", help="how many workers it is to have")


def run(arguments: argparse.Namespace) -> None:
    state_dir = running_state_dir(arguments.state_dir, is_supervised)
    answer = call_leader(
        state_dir, "scale", {"group": arguments.group, "replicas": arguments.replicas}
    )
    changes = [f"{verb} {', '.join(names)}" for verb, names in answer.items() if names]
    print(f"{arguments.group}: {'; '.join(changes) or 'no change'}")
