"""Make a running graph match its file, while it goes on serving."""

import argparse
import functools
import os

from baton.cli.graph_flags import add_graph_arguments, overrides_from
from baton.graph.apply.client import apply_graph
from baton.graph.apply.source import read_source, source_of, write_source
from baton.graph.control.nodes import is_supervised
from baton.graph.control.process_table import running_state_dir
from baton.graph.plan.hardware import find_hardware
from baton.graph.plan.validation import validate_graph
from baton.graph.spec.loader import find_graph, read_graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_graph_arguments(parser)
    parser.add_argument("--model", help="a Hugging Face name or a folder, in place of the graph's")
    parser.add_argument("--port", type=int, help="the frontend's port, in place of the graph's")
    parser.add_argument("--dry-run", action="store_true", help="only print what would change")


def run(arguments: argparse.Namespace) -> None:
    path, given = find_graph(arguments.graph), overrides_from(arguments)
    state_dir, model = running_state_dir(arguments.state_dir, is_supervised), arguments.model
    before = read_source(state_dir) if path.is_file() else None
    kept = before.kept_overrides(path, given) if before else {}
    if before and "model" in kept:
        model = before.model
    sets = [*(f"{key}={value}" for key, value in kept.items()), *given]
    graph = read_graph(path, os.environ, sets)
    # The nodes check it too, but only here does a mistake have its line in the user's file.
    validate_graph(graph, None if graph.nodes else find_hardware(os.environ), os.environ)
    source = source_of(graph, sets, model)
    show = functools.partial(print, flush=True)
    if kept:
        show(f"Keeping the earlier flags: {', '.join(sets[: len(kept)])}")
    apply_graph(state_dir, graph, model, arguments.dry_run, show)
    if not arguments.dry_run:
        write_source(state_dir, source)
