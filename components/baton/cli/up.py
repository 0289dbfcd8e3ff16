"""Run a graph on this machine until Ctrl-C."""

import argparse
import os
from pathlib import Path

from baton.graph.hardware import find_hardware
from baton.graph.plan import make_plan
from baton.graph.schema import find_graph, read_graph, shipped_graphs
from baton.graph.supervisor import run_graph
from baton.runtime.state import StateDir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shipped = ", ".join(shipped_graphs())
    parser.add_argument("graph", metavar="GRAPH", help=f"a graph file, or one of: {shipped}")
    parser.add_argument("--model", help="a Hugging Face name or a folder, in place of the graph's")
    parser.add_argument("--port", type=int, help="the frontend's port, in place of the graph's")
    parser.add_argument("--log-json", action="store_true", help="write each line as a JSON object")
    parser.add_argument("--log-requests", action="store_true", help="log each request by its id")
    parser.add_argument(
        "--prometheus-targets",
        type=Path,
        metavar="FILE",
        help="where to list the metrics addresses (default: in the state directory)",
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.log_json:
        os.environ["DYN_LOGGING_JSONL"] = "1"
    if arguments.log_requests:
        os.environ["BATON_LOG_REQUESTS"] = "1"
    graph = read_graph(find_graph(arguments.graph))
    hardware = find_hardware(os.environ)
    plan = make_plan(graph, hardware, os.environ, model=arguments.model, port=arguments.port)
    state_dir = StateDir.chosen(arguments.state_dir) or StateDir.of_port(plan.frontend.port)
    run_graph(plan, state_dir, arguments.prometheus_targets)
