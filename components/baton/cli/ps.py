"""List the processes of a running graph."""

import argparse
import json

import msgspec

from baton.gateways.settings import OPEN_ROLE
from baton.graph.control.process_table import processes, running_state_dir
from baton.runtime.members import Member, models_of

_COLUMNS = ("name", "role", "model", "node", "pid", "state", "worker_id", "metrics_url", "numerics")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON list, not a table")
    parser.add_argument(
        "--all", action="store_true", help="also list the gateways on the frontends' ports"
    )


def run(arguments: argparse.Namespace) -> None:
    members = processes(running_state_dir(arguments.state_dir))
    members = [member for member in members if arguments.all or not _is_implied(member)]
    print(json.dumps(msgspec.to_builtins(members), indent=2) if arguments.json else _table(members))


def _is_implied(member: Member) -> bool:
    """While it serves, its frontend's row stands for it, so the rows are those of the graph."""
    return member.role == OPEN_ROLE and member.group is not None and member.state == "ready"


def _table(members: list[Member]) -> str:
    shown = {"model": len(models_of(members)) > 1, "node": any(member.node for member in members)}
    columns = [name for name in _COLUMNS if shown.get(name, True)]
    rows = [[name.upper().replace("_", " ") for name in columns]]
    rows += [[str(getattr(member, name) or "-") for name in columns] for member in members]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
