"""Serve one model with no graph file, until Ctrl-C."""

import os
import sys
from collections.abc import Sequence

from baton.errors import BatonError


def run(argv: Sequence[str]) -> None:
    # These would slow down `baton --help`.
    from baton.graph.plan.hardware import find_hardware
    from baton.graph.serve.choice import choose_graph
    from baton.graph.serve.settings import ServeSettings
    from baton.graph.supervisor.console import Console
    from baton.graph.supervisor.supervisor import run_graph
    from baton.runtime.state import StateDir
    from baton.settings.schema.flags import parse

    try:
        settings = parse(ServeSettings, argv, os.environ, prog="baton serve")
    except BatonError as error:
        if not argv or not argv[0].startswith("-") or any(w.startswith("--model") for w in argv):
            raise
        raise BatonError(
            f"{error}\nPut the model first, or a switch may take it as its value"
        ) from None
    plan, description = choose_graph(argv, settings, find_hardware(os.environ), os.environ)
    message = f"Serving {settings.model} with {description}"
    if settings.dry_run:
        print(message, file=sys.stderr)
        print(plan.graph.text, end="")
        return
    console = Console([launch.name for launch in plan.launches], settings.log_json)
    console.log(message)
    if settings.is_guarded:
        console.log(f"Clients use the gateway, on port {settings.port}")
    state_dir = StateDir.chosen(settings.state_dir) or StateDir.of_port(settings.port, None)
    run_graph(plan, state_dir, console=console)
