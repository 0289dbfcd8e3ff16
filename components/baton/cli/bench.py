"""Measure servers and graphs under a workload, or the engine alone."""

import argparse
from pathlib import Path

from baton.bench import flags
from baton.bench.engine.flags import add_engine_flags
from baton.bench.shapes import SHAPES, write_shape
from baton.bench.workloads.flags import add_workload_flags
from baton.errors import BatonError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_shared_flags(parser, needs_model=False)
    parser.add_argument(
        "--verify",
        action="store_true",
        default=None,  # which leaves it out of a benchmark's JSON
        help="time nothing: send the same requests alone, warm and in a batch, and count those "
        "that keep their text and logprobs (default: 32 of 100-400 tokens in and up to 128 out)",
    )
    _add_target_flags(parser)
    add_workload_flags(parser)
    _add_request_flags(parser)
    _add_report_flags(parser)
    commands = parser.add_subparsers(title="other commands", dest="command")
    text = "time the built-in engine alone, beside the device's floors"
    # With defaults of its own it would undo a --json or --dtype that stands before `engine`.
    add_engine_flags(
        commands.add_parser(
            "engine", help=text, description=text, argument_default=argparse.SUPPRESS
        )
    )
    text = "write a model folder without weights, for --load-format dummy"
    shape = commands.add_parser("shape", help=text, description=text)
    shape.add_argument("name", choices=SHAPES)
    shape.add_argument("folder", type=Path)


def run(arguments: argparse.Namespace) -> None:
    if arguments.verify and arguments.command:
        raise BatonError(f"--verify asks servers, so it cannot go with `{arguments.command}`")
    if arguments.command == "shape":
        write_shape(arguments.name, arguments.folder)
        print(f"Wrote {arguments.folder}; serve it with `load-format: dummy`")
    elif arguments.command == "engine":
        # Imported at the top, these three would slow down every other command.
        from baton.bench.engine import command as engine

        engine.run(arguments)
    elif arguments.verify:
        from baton.bench.verify import command as verify

        verify.run(arguments)
    else:
        from baton.bench.serving import command as serving

        serving.run(arguments)


def _add_target_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("targets (default: the graph that is running)")
    group.add_argument("--graph", nargs="+", action="extend", default=[], help="graphs to start")
    group.add_argument(
        "--url",
        type=flags.api_url,
        nargs="+",
        action="extend",
        default=[],
        help="OpenAI servers; a key comes from BATON_API_KEY or OPENAI_API_KEY",
    )
    group.add_argument(
        "--served-model-name",
        metavar="NAME",
        help="the model to ask a URL, or a graph of several, for",
    )
    group.add_argument("--together", action="store_true", help="run all targets at the same time")
    group.add_argument("--verbose", action="store_true", help="show the graphs' output")
    group.add_argument("--dry-run", action="store_true", help="only describe the workload")


def _add_request_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("requests")
    group.add_argument(
        "--prompts",
        choices=("ids", "text", "chat"),
        help="token ids (default), text (default with --verify), or a chat message",
    )
    group.add_argument("--tokenizer", help="a name or a folder (default for text: the model's)")
    group.add_argument(
        "--prompt-seed", type=int, metavar="N", help="for the tokens (default: new for each run)"
    )
    group.add_argument(
        "--extra-body",
        type=flags.json_object,
        default={},
        metavar="JSON",
        help="more fields for each request; null takes one out",
    )
    group.add_argument(
        "--warm-up",
        type=flags.whole(0, 10_000),
        metavar="N",
        help="requests before the measured ones (default: 2)",
    )
    group.add_argument(
        "--timeout",
        type=flags.positive,
        default=600,
        metavar="SECONDS",
        help="the silence after which a request has failed (default: 600)",
    )


def _add_report_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("report (a TIME is 500ms or 2s; a bare number is in ms)")
    for flag, what in {
        "--ttft": "time to first token",
        "--itl": "mean time between tokens",
        "--pause": "longest pause between tokens",
    }.items():
        text = f"goodput's limit on a request's {what}"
        group.add_argument(flag, type=flags.milliseconds, metavar="TIME", help=text)
    group.add_argument("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf to draw")
