"""Check that this machine can serve, and time a KV transfer between two processes."""

import argparse
import json
import os
from dataclasses import asdict

from baton.cli.graph_flags import add_graph_arguments, graph_from
from baton.doctor.examination import examine
from baton.doctor.findings import Finding
from baton.doctor.share import Share
from baton.errors import BatonError
from baton.graph.review import review


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_graph_arguments(parser, optional=True)
    parser.add_argument("--model", help="a Hugging Face name or a folder, in place of the graph's")
    parser.add_argument("--port", type=int, help="the frontend's port, in place of the graph's")
    parser.add_argument(
        "--node", metavar="NAME", help="the node that this machine is (default: by its address)"
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list of the findings")


def run(arguments: argparse.Namespace) -> None:
    share = None
    if arguments.graph is not None:
        share = Share.of(review(graph_from(arguments), None, os.environ), arguments.node)
    elif arguments.set or arguments.model or arguments.port or arguments.node:
        raise BatonError("--set, --model, --port and --node apply to a graph; name one")
    findings = []
    for finding in examine(share, arguments.state_dir, os.environ):
        findings.append(finding)
        if not arguments.json:
            print(_lines(finding), flush=True)
    if arguments.json:
        print(json.dumps([asdict(each) for each in findings], indent=2))
    if failed := sum(each.status == "failed" for each in findings):
        raise BatonError(f"{failed} check{'s' * (failed > 1)} failed")


def _lines(finding: Finding) -> str:
    fix = f"\n{'':20}fix: {finding.fix}" if finding.fix else ""
    return f"{finding.status:9}{finding.topic:11}{finding.text}{fix}"
