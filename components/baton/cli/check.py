"""Find the mistakes in a graph and its models, without starting anything."""

import argparse
import os
import sys

from baton.cli.graph_flags import add_graph_arguments, graph_from
from baton.errors import BatonError
from baton.graph.plan.hardware import Hardware, find_hardware
from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.plan.model_check import check_models
from baton.graph.plan.start_check import check_starts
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
    parser.add_argument(
        "--online",
        action="store_true",
        help="fetch the config and tokenizer of a model that is not on disk, to check it too",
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
    for_this_machine = not graph.nodes and arguments.gpus is None
    if for_this_machine:
        hardware = find_hardware(os.environ)
    else:
        hardware = Hardware(1, tuple(map(str, range(arguments.gpus or 0))))
    plan = validate_graph(graph, hardware, os.environ)
    # The Hub's client reads these as it is imported.
    shared = plan.context.environment(None).values
    os.environ.update({name: shared[name] for name in shared if name.startswith("HF_")})
    notes = check_starts(plan, for_this_machine=for_this_machine)
    notes += check_models(plan, online=arguments.online, for_this_machine=for_this_machine)
    print(_summary(plan))
    for note in notes:
        print(note, file=sys.stderr)


def _only_model(plan: LaunchPlan) -> str | None:
    """As the file names it."""
    return plan.graph.groups[0].model or plan.graph.model


def _summary(plan: LaunchPlan) -> str:
    models = plan.suffixes
    served = f"{len(models)} models" if len(models) > 1 else _only_model(plan)
    lines = [f"The graph {plan.name} is valid. It serves {served} with:"]
    width = max(len(launch.name) for launch in plan.launches)
    for launch in plan.launches:
        facts = [launch.role]
        if launch.model and len(models) > 1:
            facts.append(launch.model)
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
