"""Print a graph as an sbatch script or as Kubernetes manifests."""

import argparse
import os
import sys

from baton.cli.graph_flags import add_graph_arguments, graph_from
from baton.errors import BatonError
from baton.graph.plan.validation import validate_graph
from baton.graph.render import dynamo, kubernetes, slurm
from baton.graph.render.containers import Rdma
from baton.graph.render.rendering import refuse_secrets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_graph_arguments(parser)
    parser.add_argument(
        "--to",
        required=True,
        choices=("slurm", "dynamo", "kubernetes"),
        help="an sbatch script, a DynamoGraphDeployment, or manifests that need no operator",
    )
    parser.add_argument("--model", help="a Hugging Face name or a folder, in place of the graph's")
    parser.add_argument("--port", type=int, help="the frontend's port, in place of the graph's")
    parser.add_argument(
        "--rdma",
        metavar="RESOURCE[=N]",
        help="give each worker's pod N of the cluster's RDMA devices, such as rdma/ib, and run it "
        "as root with IPC_LOCK",
    )


def run(arguments: argparse.Namespace) -> None:
    graph = graph_from(arguments)
    plan = validate_graph(graph, None, {})  # this machine says nothing about a cluster
    rdma = None if arguments.rdma is None else Rdma.parse(arguments.rdma)
    if arguments.to == "slurm":
        if rdma:
            raise BatonError("--rdma goes only with pods: a Slurm job has its hosts' devices")
        rendering = slurm.render(plan, arguments.state_dir)
    elif arguments.state_dir:
        raise BatonError("--state-dir goes only with `--to slurm`: each pod keeps its own state")
    else:
        rendering = (dynamo if arguments.to == "dynamo" else kubernetes).render(graph, rdma)
    refuse_secrets(rendering, graph, os.environ)
    sys.stdout.buffer.write(rendering.text.encode(errors="surrogateescape"))  # UTF-8 anywhere
    for note in rendering.notes:
        print(f"note: {note}", file=sys.stderr)
