"""The arguments by which a command takes a graph."""

import argparse
import os

from baton.graph.spec.graph import Graph
from baton.graph.spec.loader import find_graph, read_graph, shipped_graphs


def add_graph_arguments(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    parser.add_argument(
        "graph",
        metavar="GRAPH",
        nargs="?" if optional else None,
        help=f"a graph file, or one of: {', '.join(shipped_graphs())}",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="PATH=VALUE",
        help="overrule one key of the graph, as in workers.decode.replicas=2; may be repeated",
    )


def graph_from(arguments: argparse.Namespace) -> Graph:
    return read_graph(find_graph(arguments.graph), os.environ, overrides_from(arguments))


def overrides_from(arguments: argparse.Namespace) -> list[str]:
    """Those of `--set`, and `--model` and `--port` in that form, if the command has them."""
    flags = {"model": "model", "port": "frontend.port"}
    given = {path: getattr(arguments, flag, None) for flag, path in flags.items()}
    sets = [f"{path}={value}" for path, value in given.items() if value not in (None, "")]
    return [*arguments.set, *sets]
