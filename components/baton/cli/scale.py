"""Add workers to a group of a running graph, or drain some."""

import argparse

from baton.cli.titles import with_model
from baton.graph.control.client import call_leader
from baton.graph.control.nodes import is_supervised
from baton.graph.control.process_table import processes, running_state_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("group", metavar="GROUP", help="a group under the graph's `workers`")
    parser.add_argument("replicas", type=int, metavar="N", help="how many workers it is to have")


def run(arguments: argparse.Namespace) -> None:
    state_dir = running_state_dir(arguments.state_dir, is_supervised)
    members = processes(state_dir, refresh=False)  # the group may have none left afterwards
    answer = call_leader(
        state_dir, "scale", {"group": arguments.group, "replicas": arguments.replicas}
    )
    changes = [f"{verb} {', '.join(names)}" for verb, names in answer.items() if names]
    members += processes(state_dir, refresh=False)
    own = [member for member in members if member.group == arguments.group]
    print(f"{with_model(arguments.group, own, members)}: {'; '.join(changes) or 'no change'}")
