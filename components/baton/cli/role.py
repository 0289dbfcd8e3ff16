"""Give a running worker another role."""

import argparse

from baton.cli.titles import with_model
from baton.graph.control.client import change_role
from baton.graph.control.process_table import processes, running_state_dir
from baton.settings.worker import CHANGEABLE_ROLES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the worker, as `baton ps` names it")
    parser.add_argument("role", choices=CHANGEABLE_ROLES)


def run(arguments: argparse.Namespace) -> None:
    state_dir = running_state_dir(arguments.state_dir)
    change = change_role(state_dir, arguments.name, arguments.role)
    members = processes(state_dir, refresh=False)
    own = [member for member in members if member.name == arguments.name]
    title = with_model(arguments.name, own, members)
    if change.previous == change.role:
        print(f"{title}: already {change.role}")
    else:
        print(f"{title}: {change.previous} -> {change.role} in {change.seconds:.2f} s")
