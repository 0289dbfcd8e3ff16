"""The `baton` command."""

import argparse
from pathlib import Path

from baton.cli import bench, clear_cache, ps, top, up
from baton.runtime.lifecycle import exit_status

_COMMANDS = {"up": up, "ps": ps, "top": top, "clear-cache": clear_cache, "bench": bench}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="baton",
        description="Serve language models with prefill and decode on separate workers.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.add_argument(
            "--state-dir",
            type=Path,
            metavar="DIR",
            help="the graph's state directory (default: $BATON_STATE_DIR, or one for each port)",
        )
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args()
    return exit_status(lambda: arguments.run(arguments))
