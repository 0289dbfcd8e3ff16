"""Run a graph, or one node of it, until Ctrl-C."""

import argparse
import os
from pathlib import Path

from baton.cli.graph_flags import add_graph_arguments, graph_from, overrides_from
from baton.errors import BatonError
from baton.graph.apply.source import source_of
from baton.graph.plan.hardware import find_hardware
from baton.graph.plan.launch_plan import make_plan
from baton.runtime.state import StateDir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_graph_arguments(parser)
    parser.add_argument("--model", help="a Hugging Face name or a folder, in place of the graph's")
    parser.add_argument("--port", type=int, help="the frontend's port, in place of the graph's")
    parser.add_argument(
        "--node", metavar="NAME", help="start only this node, here (default: all, over ssh)"
    )
    parser.add_argument(
        "--ssh-timeout",
        type=float,
        default=15,
        metavar="SECONDS",
        help="a connection that is silent for this long is lost (default: 15)",
    )
    parser.add_argument("--log-json", action="store_true", help="write each line as a JSON object")
    parser.add_argument("--log-requests", action="store_true", help="log each request by its id")
    parser.add_argument(
        "--prometheus-targets",
        type=Path,
        metavar="FILE",
        help="where to list the metrics addresses (default: in the state directory)",
    )


def run(arguments: argparse.Namespace) -> None:
    if not 1 <= arguments.ssh_timeout <= 3600:
        raise BatonError(
            f"--ssh-timeout: expected 1 to 3600 seconds, got {arguments.ssh_timeout:g}"
        )
    if arguments.log_json:
        os.environ["DYN_LOGGING_JSONL"] = "1"
    if arguments.log_requests:
        os.environ["BATON_LOG_REQUESTS"] = "1"
    graph, node = graph_from(arguments), arguments.node
    is_launcher = bool(graph.nodes) and node is None
    hardware = None if is_launcher else find_hardware(os.environ)
    plan = make_plan(graph, hardware, os.environ, model=arguments.model, node=node)
    state_dir = StateDir.chosen(arguments.state_dir) or StateDir.of_port(plan.frontend.port, node)
    source = source_of(graph, overrides_from(arguments), arguments.model)

    # These would slow down `baton --help`.
    if is_launcher:
        from baton.graph.ssh.launcher import launch_graph

        launch_graph(plan, state_dir, arguments.prometheus_targets, arguments.ssh_timeout, source)
    else:
        from baton.graph.supervisor.supervisor import run_graph

        run_graph(plan, state_dir, arguments.prometheus_targets, source=source)
