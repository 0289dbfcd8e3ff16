"""The `baton` command."""

import argparse
import importlib
import sys
from pathlib import Path

from baton.cli import serve
from baton.runtime.lifecycle import exit_status
from baton.version import version_text

# Each is a module of this package.
_COMMANDS = (
    *("serve", "up", "apply", "down", "ps", "top", "logs", "scale", "restart", "role"),
    *("clear-cache", "check", "doctor", "render", "bench", "plan"),
)


def main() -> int:
    if sys.argv[1:2] == ["serve"]:  # it takes a worker's flags, which have a parser of their own
        return exit_status(lambda: serve.run(sys.argv[2:]))
    parser = argparse.ArgumentParser(
        prog="baton",
        description="Serve language models with prefill and decode on separate workers.",
    )
    parser.add_argument("--version", action="version", version=version_text())
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # Only `--help` and a misspelt command need to load them all.
    asked = [word for word in sys.argv[1:2] if word in _COMMANDS]
    for name in asked or _COMMANDS:
        command = importlib.import_module(f"baton.cli.{name.replace('-', '_')}")
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        if command is serve:
            continue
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
