"""Check that this machine can serve, and time a KV transfer and the collectives of its GPUs."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict

from baton.cli.graph_flags import add_graph_arguments, graph_from
from baton.doctor.checks import check_machine
from baton.doctor.findings import Finding
from baton.doctor.local_part import LocalPart
from baton.errors import BatonError
from baton.graph.plan.validation import validate_graph

_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_START_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_graph_arguments(parser, optional=True)
    parser.add_argument("--model", help="a Hugging Face name or a folder, in place of the graph's")
    parser.add_argument("--port", type=int, help="the frontend's port, in place of the graph's")
    parser.add_argument(
        "--node", metavar="NAME", help="the node that this machine is (default: by its address)"
    )
    parser.add_argument(
        "--engine",
        choices=["trtllm"],
        help=f"instead, serve --model (default: {_SMALL_MODEL}) on this engine, unsplit and "
        "split, and try all that Baton needs of it",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="with --engine, the time allowed for the download and for each start of workers "
        f"(default: {_START_SECONDS})",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print a JSON list of the findings; with --engine, a report to attach to a bug",
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.engine:
        _check_engine(arguments)
    else:
        _check_machine(arguments)


def _check_machine(arguments: argparse.Namespace) -> None:
    if arguments.timeout is not None:
        raise BatonError("--timeout applies to --engine trtllm")
    part = None
    if arguments.graph is not None:
        part = LocalPart.of(validate_graph(graph_from(arguments), None, os.environ), arguments.node)
    elif arguments.set or arguments.model or arguments.port or arguments.node:
        raise BatonError("--set, --model, --port and --node apply to a graph; name one")
    findings = []
    for finding in check_machine(part, arguments.state_dir, os.environ):
        findings.append(finding)
        if not arguments.json:
            print(_lines(finding), flush=True)
    if arguments.json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    _raise_failures(findings)


def _check_engine(arguments: argparse.Namespace) -> None:
    if any(getattr(arguments, name) for name in ("graph", "set", "port", "node", "state_dir")):
        raise BatonError(
            "--engine runs its own graphs; leave out GRAPH, --set, --port, --node and --state-dir"
        )
    seconds = _START_SECONDS if arguments.timeout is None else arguments.timeout
    if not 1 <= seconds <= 86400:
        raise BatonError(f"--timeout: expected 1 to 86400 seconds, got {seconds:g}")

    from baton.doctor.trtllm.command import check_trtllm  # it would slow down `baton --help`

    output = sys.stderr if arguments.json else sys.stdout
    result = check_trtllm(
        arguments.model or _SMALL_MODEL,
        seconds,
        lambda finding: print(_lines(finding), file=output, flush=True),
    )
    if arguments.json:
        print(json.dumps(result.report, indent=2))
    if result.was_interrupted:
        raise BatonError("stopped before the last check")
    advice = "" if arguments.json else "; --json gives a report with the logs, to attach to a bug"
    _raise_failures(result.findings, advice)


def _raise_failures(findings: Sequence[Finding], advice: str = "") -> None:
    if failed := sum(finding.status == "failed" for finding in findings):
        raise BatonError(f"{failed} {'check' if failed == 1 else 'checks'} failed{advice}")


def _lines(finding: Finding) -> str:
    fix = f"\n{'':20}fix: {finding.fix}" if finding.fix else ""
    return f"{finding.status:9}{finding.topic:11}{finding.text}{fix}"
