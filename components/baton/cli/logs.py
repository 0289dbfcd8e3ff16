"""Print the log of a graph, running or stopped: all of it, some processes', or one request's."""

import argparse

from baton.errors import BatonError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", nargs="?", help="a process, a group or a role (default: all)"
    )
    parser.add_argument("-f", "--follow", action="store_true", help="go on until Ctrl-C")
    parser.add_argument(
        "-n", "--tail", type=int, metavar="N", help="begin with the last N lines (default: all)"
    )
    parser.add_argument(
        "--request", metavar="ID", help="only this request: its x-request-id, or its response's id"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.tail is not None and arguments.tail < 0:
        raise BatonError(f"--tail: expected 0 or more lines, got {arguments.tail}")
    request = None if arguments.request is None else arguments.request.strip()
    if request == "":
        raise BatonError("--request: expected an id, got nothing")

    # These would slow down `baton --help`.
    from baton.graph.logs.printing import print_log
    from baton.graph.logs.sources import logged_state_dir

    state_dir = logged_state_dir(arguments.state_dir)
    print_log(state_dir, arguments.name, request, arguments.tail, arguments.follow)
