"""Stop a running graph on all its nodes, once its open requests have finished."""

import argparse

from baton.graph.control.client import bring_down
from baton.graph.control.nodes import is_supervised
from baton.graph.control.process_table import running_state_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    bring_down(running_state_dir(arguments.state_dir, is_supervised))
    print("The graph has stopped.")
