"""The flags that describe a workload. Each sets the field of that name, or the pace."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any, get_args

from baton.bench import flags
from baton.bench.workloads.synthetic import (
    Fixed,
    Mixed,
    MultiTurn,
    SharedPrefix,
    Shifting,
    TrafficPhase,
    TurnOrder,
)
from baton.bench.workloads.trace import Replay
from baton.bench.workloads.trace_values import TIME_UNITS
from baton.bench.workloads.workload import (
    MAX_REQUESTS,
    MAX_TOKENS,
    Arrivals,
    RequestSpec,
    Workload,
    arrival_times,
    closed_loop,
    open_loop,
)
from baton.errors import BatonError

Dataset = Fixed | MultiTurn | Shifting | Replay

_KINDS: dict[str, type[Dataset]] = {
    "fixed": Fixed,
    "shared-prefix": SharedPrefix,
    "multi-turn": MultiTurn,
    "mixed": Mixed,
    "shifting": Shifting,
    "trace": Replay,
}
_FIELDS: dict[str, tuple[Any, str, str]] = {
    "requests": (flags.count, "N", "how many to send; of a trace, its first rows"),
    "input_tokens": (flags.lengths, "LENGTH", "a prompt's own tokens: 128, or a range, 16-200"),
    "output_tokens": (flags.lengths, "LENGTH", "an answer's tokens"),
    "prefixes": (flags.count, "N", "how many different prefixes"),
    "prefix_tokens": (flags.lengths, "LENGTH", "a prefix's tokens"),
    "conversations": (flags.count, "N", "how many conversations"),
    "turns": (flags.whole(1, 1000), "N", "the turns of each"),
    "document_tokens": (flags.lengths, "LENGTH", "the document that starts each"),
    "long_requests": (flags.count, "N", "how many long prompts"),
    "long_rate": (flags.positive, "RATE", "long prompts a second"),
    "long_input_tokens": (flags.lengths, "LENGTH", "a long prompt's tokens"),
    "long_output_tokens": (flags.lengths, "LENGTH", "its answer's tokens"),
    "ramp_seconds": (flags.positive, "SECONDS", "how long one phase takes to fade into the next"),
    "trace": (Path, "FILE", "a Mooncake JSONL or Azure CSV file to replay"),
    "time_scale": (flags.positive, "FACTOR", "multiplies its times: 2 is half as fast"),
    "length_scale": (flags.positive, "FACTOR", "multiplies its lengths"),
    "output_scale": (flags.positive, "FACTOR", "multiplies its output lengths instead"),
    "max_input_tokens": (flags.tokens, "N", "cuts its prompts, after scaling"),
    "hash_tokens": (flags.tokens, "N", "the tokens that one of its hash ids stands for"),
}
_DEFAULT_CONCURRENCY = 4


class _AddPhase(argparse.Action):
    def __call__(
        self,
        parser: object,
        namespace: argparse.Namespace,
        values: Any,
        option_string: object = None,
    ) -> None:
        try:
            seconds, rate = map(flags.positive, values[:2])
            phase = TrafficPhase(seconds, rate, *map(flags.lengths, values[2:]))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        namespace.phase = (*(namespace.phase or ()), phase)


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("workload")
    text = "default: fixed, or shifting with --phase, or trace with --trace"
    group.add_argument("--workload", choices=_KINDS, help=text)
    group.add_argument(
        "--phase",
        nargs=4,
        action=_AddPhase,
        metavar=("SECONDS", "RATE", "INPUT", "OUTPUT"),
        help="a stretch of shifting traffic, such as 120 20 4000-8000 100-300; repeat it",
    )
    for name, (read, metavar, text) in _FIELDS.items():
        group.add_argument(
            _flag(name), type=read, metavar=metavar, help=text + _defaults_help(name)
        )
    text = "of the conversations in each round" + _defaults_help("turn_order")
    group.add_argument("--turn-order", choices=get_args(TurnOrder), help=text)
    group.add_argument("--time-unit", choices=TIME_UNITS, help="of a trace's times, if numbers")
    group.add_argument("--seed", type=int, default=0, help="for lengths, order and arrivals")
    group = parser.add_argument_group("pace")
    loop = group.add_mutually_exclusive_group()
    loop.add_argument(
        "--concurrency",
        type=flags.count,
        metavar="N",
        help=f"closed loop: open requests (default: {_DEFAULT_CONCURRENCY}, or a trace's times)",
    )
    loop.add_argument("--rate", type=flags.positive, help="open loop: requests a second")
    group.add_argument("--arrivals", choices=("poisson", "even"), help="default: poisson")


def dataset_from(arguments: argparse.Namespace) -> Dataset:
    kind = arguments.workload = arguments.workload or _implied_kind(arguments)
    values = vars(arguments)
    names = (*_FIELDS, "turn_order", "time_unit", "phase")
    given = {name: values[name] for name in names if values[name] is not None}
    for name in given:
        if kind not in (kinds := _defaults_by_kind(name)):
            raise BatonError(f"{_flag(name)} is for --workload {' or '.join(kinds)}, not {kind}")
    if kind == "trace" and not arguments.trace:
        raise BatonError("--workload trace needs --trace FILE")
    if kind == "shifting" and not arguments.phase:
        raise BatonError("--workload shifting needs --phase SECONDS RATE INPUT OUTPUT")
    if kind == "shifting" and (arguments.rate or arguments.concurrency):
        raise BatonError("each --phase has its own rate; leave out --rate and --concurrency")
    dataset = _KINDS[kind](**given)
    if isinstance(dataset, MultiTurn) and dataset.conversations * dataset.turns > MAX_REQUESTS:
        raise BatonError(f"--conversations times --turns is over {MAX_REQUESTS:,} requests")
    return dataset


def _implied_kind(arguments: argparse.Namespace) -> str:
    if arguments.trace:
        return "trace"
    return "shifting" if arguments.phase else "fixed"


def workload_from(dataset: Dataset, arguments: argparse.Namespace) -> Workload:
    workload = _paced(dataset.sample(arguments.seed), arguments)
    if isinstance(dataset, Mixed):
        workload = dataset.with_long_prompts(workload, arguments.seed)
    for request in workload.requests:
        if max(request.input_tokens, request.output_tokens) > MAX_TOKENS:
            raise BatonError(f"a prompt or an answer would have over {MAX_TOKENS:,} tokens")
    return workload


def _paced(requests: list[RequestSpec], arguments: argparse.Namespace) -> Workload:
    if arguments.arrivals and not arguments.rate:
        raise BatonError("--arrivals needs --rate")
    if arguments.time_scale and (arguments.rate or arguments.concurrency):
        raise BatonError("--time-scale has no effect beside --rate or --concurrency")
    if arguments.rate:
        arrivals: Arrivals = arguments.arrivals or "poisson"
        times = arrival_times(len(requests), arguments.rate, arrivals, arguments.seed)
        return open_loop(requests, times)
    if (arguments.trace or arguments.phase) and not arguments.concurrency:
        return Workload(tuple(requests))
    return closed_loop(requests, arguments.concurrency or _DEFAULT_CONCURRENCY)


def _defaults_by_kind(name: str) -> dict[str, object]:
    """The workloads that have this field, each with its default."""
    return {
        kind: field.default
        for kind, dataset in _KINDS.items()
        for field in dataclasses.fields(dataset)
        if field.name == name
    }


def _defaults_help(name: str) -> str:
    known = _defaults_by_kind(name).items()
    shown = [
        f"{kind}: {value}" for kind, value in known if value not in (None, dataclasses.MISSING)
    ]
    return f" ({', '.join(shown)})" if shown else ""


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
