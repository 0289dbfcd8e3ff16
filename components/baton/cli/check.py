"""Find the mistakes in a graph, without starting or downloading anything."""

import argparse
import os

from baton.cli.graph_flags import add_graph_arguments, graph_from
from baton.errors import BatonError
from baton.graph.plan.hardware import Hardware, find_hardware
from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.plan.validation import validate_graph
from baton.graph.spec.graph import MAX_GPUS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_graph_arguments(parser, optional=True)
    parser.add_argument("--model", help="a Hugging Face name or a folder, in place of the graph's")
    parser.add_argument(
        "--gpus",
        type=int,
        metavar="N",
        help="check a graph without nodes for a machine with N GPUs (default: this one's)",
    )
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema of graphs")


def run(arguments: argparse.Namespace) -> None:
    if arguments.schema:
        # Imported here, so that `baton --help` does not wait for pydantic.
        from baton.graph.spec.json_schema import schema_text
        from baton.graph.spec.schema import json_schema

        print(schema_text(json_schema()))
        return
    if arguments.graph is None:
        raise BatonError("name a graph to check, or ask for --schema")
    if not 0 <= (arguments.gpus or 0) <= MAX_GPUS:
        raise BatonError(f"--gpus: expected 0 to {MAX_GPUS}, got {arguments.gpus}")
    graph = graph_from(arguments)
    if graph.nodes or arguments.gpus is not None:
        hardware = Hardware(1, tuple(map(str, range(arguments.gpus or 0))))
    else:
        hardware = find_hardware(os.environ)
    print(_summary(validate_graph(graph, hardware, os.environ)))


def _summary(plan: LaunchPlan) -> str:
    graph = plan.graph
    lines = [f"The graph {graph.name} is valid. It serves {graph.model} with:"]
    width = max(len(launch.name) for launch in plan.launches)
    for launch in plan.launches:
        facts = [launch.role]
        if launch.nodes:
            facts.append("on " + " and ".join(launch.nodes))
        if launch.port:
            facts.append(f"port {launch.port}")
        if launch.gpus:
            facts.append("1 GPU" if launch.gpus == 1 else f"{launch.gpus} GPUs")
        lines.append(f"  {launch.name:{width}}  {', '.join(facts)}")
    needed = (secret for launch in plan.launches for secret in launch.secrets.values())
    lines += dict.fromkeys(
        f"Before it starts: {secret.problem}" for secret in needed if secret.problem
    )
    return "\n".join(lines)
