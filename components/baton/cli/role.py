"""Give a running worker another role."""

import argparse

from baton.graph.control.client import change_role
from baton.graph.control.process_table import running_state_dir
from baton.settings.worker import CHANGEABLE_ROLES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the worker, as `baton ps` names it")
    parser.add_argument("role", choices=CHANGEABLE_ROLES)


def run(arguments: argparse.Namespace) -> None:
    change = change_role(running_state_dir(arguments.state_dir), arguments.name, arguments.role)
    if change.previous == change.role:
        print(f"{arguments.name}: already {change.role}")
    else:
        print(f"{arguments.name}: {change.previous} -> {change.role} in {change.seconds:.2f} s")
