"""Simulate where splitting wins: each model's prompt lengths against a latency limit."""

import argparse
import itertools
import os
from collections.abc import Sequence
from typing import NamedTuple

from baton.balance.settings import Rules
from baton.bench import flags
from baton.bench.report.files import check_outputs, json_settings, write_json
from baton.bench.report.progress import Progress
from baton.bench.report.summary import LatencyLimits
from baton.bench.report.table import align_columns
from baton.bench.workloads.synthetic import Fixed, LengthRange
from baton.bench.workloads.workload import Workload
from baton.errors import BatonError
from baton.graph.plan.hardware import find_hardware
from baton.planner.command import run_interruptibly
from baton.planner.flags import add_run_flags, add_worker_flags
from baton.planner.layouts import all_layouts, with_room_for, worker_types
from baton.planner.map.capacity import GOOD_SHARE, SteadyTraffic, capacities
from baton.planner.map.cell import Cell, Side
from baton.planner.parallel import run_all
from baton.planner.profile import Profile, find_profile, read_models
from baton.planner.report import collectives_note
from baton.planner.scenario import ClusterLayout, Scenario
from baton.runtime.lifecycle import exit_status

_FEWEST_REQUESTS = 8  # for a trend in their waits
_LIMITS = {"ttft": "first token", "itl": "mean between tokens", "pause": "longest pause"}
_MIN_SECONDS, _MAX_SECONDS = 30, 600
_LIFETIMES = 3  # of the slowest request within the limits, for the workers to fill up


class _Column(NamedTuple):
    """A model at one prompt length. Its cells share their simulations."""

    traffic: SteadyTraffic
    layouts: list[ClusterLayout]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m baton.planner.map", description=__doc__)
    add_run_flags(parser)
    group = parser.add_argument_group("traffic and limits (one limit may have several values)")
    group.add_argument("--input-tokens", required=True, type=flags.tokens, nargs="+", metavar="N")
    group.add_argument("--output-tokens", required=True, type=flags.lengths, metavar="LENGTH")
    for name, text in _LIMITS.items():
        group.add_argument(
            f"--{name}",
            required=name != "pause",
            type=flags.milliseconds,
            nargs="+",
            metavar="TIME",
            help=f"on a request's {text}",
        )
    group.add_argument("--seed", type=int, default=0, help="for lengths and arrivals")
    group.add_argument(
        "--min-requests",
        type=flags.tokens,
        default=4000,
        metavar="N",
        help="in each run; with fewer, the winners follow the seed (default: %(default)s)",
    )
    add_worker_flags(parser)
    arguments = parser.parse_args(argv)
    return exit_status(lambda: run_interruptibly(_map, arguments))


def _map(arguments: argparse.Namespace) -> None:
    paths = [find_profile(name) for name in arguments.step_times]
    models = read_models(paths)
    for path in paths:
        check_outputs(arguments.json, arguments.plot, {"--step-times": path})
    values = {name: sorted(set(getattr(arguments, name) or [None])) for name in _LIMITS}
    axis, *more = [name for name in _LIMITS if len(values[name]) > 1] or ["itl"]
    if more:
        raise BatonError(f"both --{axis} and --{more[0]} have several values; only one limit may")
    limits = list(itertools.starmap(LatencyLimits, itertools.product(*values.values())))
    lengths = sorted(set(arguments.input_tokens))
    columns = [_column(arguments, model, length) for model in models for length in lengths]
    title = _title(arguments, axis, has_ranks=any(model[-1].size > 1 for model in models))
    print(title, flush=True)
    cells = _simulate(arguments, columns, limits)
    print("", *_table(cells, axis), sep="\n", flush=True)
    if arguments.json:
        content = {"simulated": True, "settings": json_settings(vars(arguments)), "cells": cells}
        write_json(arguments.json, "baton-plan-map", content)
    if arguments.plot:
        from baton.planner.map.plot import write_plot  # an extra, and slow to import

        write_plot(arguments.plot, title, cells, f"{axis}_ms", _LIMITS[axis])


def _column(arguments: argparse.Namespace, profiles: Sequence[Profile], length: int) -> _Column:
    output, ttft, itl = arguments.output_tokens, max(arguments.ttft), max(arguments.itl)
    scenario = Scenario(
        types=with_room_for(length + output.high, worker_types(arguments, profiles)),
        workload=Workload(()),
        limits=LatencyLimits(),
        rules=Rules(ttft=ttft, itl=itl),
        link_bytes_per_second=arguments.link_speed * 1e9,
        prefix_caching=False,
    )
    dataset = Fixed(input_tokens=LengthRange(length, length), output_tokens=output)
    seconds = max(_MIN_SECONDS, _LIFETIMES * (ttft + itl * output.high) / 1e3)
    run = (
        min(seconds, _MAX_SECONDS),
        arguments.seed,
        max(arguments.min_requests, _FEWEST_REQUESTS),
    )
    traffic = SteadyTraffic(scenario, dataset, *run)
    return _Column(traffic, all_layouts(arguments, scenario.types))


def _simulate(
    arguments: argparse.Namespace, columns: list[_Column], limits: list[LatencyLimits]
) -> list[Cell]:
    def search(task: tuple[int, str]) -> tuple[tuple[int, str], list[Side]]:
        traffic, layouts = columns[task[0]]
        found = capacities(traffic, [each for each in layouts if each.kind == task[1]], limits)
        return task, [Side(rate / arguments.gpus, layout) for rate, layout in found]

    tasks = list(itertools.product(range(len(columns)), ("fixed", "unsplit")))
    sides = {}
    with Progress("simulating", len(tasks), "sweep") as progress:
        for task, found in run_all(
            search, tasks, arguments.jobs or find_hardware(os.environ).cores
        ):
            sides[task] = found
            progress.advance()
    return [
        Cell(traffic.scenario.description, traffic.dataset.input_tokens.low, *row)
        for number, (traffic, _) in enumerate(columns)
        for row in zip(limits, sides[number, "fixed"], sides[number, "unsplit"], strict=True)
    ]


def _title(arguments: argparse.Namespace, axis: str, *, has_ranks: bool) -> str:
    fixed = [
        f"{text} {values[0]:,g} ms"
        for name, text in _LIMITS.items()
        if name != axis and (values := getattr(arguments, name))
    ]
    note = collectives_note(arguments.collective_latency, arguments.collective_speed)
    return (
        f"Simulated: the highest rate on {arguments.gpus} GPUs that keeps {GOOD_SHARE:.0%} of "
        f"requests within the limits\n{arguments.output_tokens} tokens out; {'; '.join(fixed)}; "
        f"KV cache pulled at {arguments.link_speed:g} GB/s a rank"
    ) + (f"\n{note}" if has_ranks else "")


def _table(cells: list[Cell], axis: str) -> list[str]:
    lines = []
    for model, group in itertools.groupby(cells, lambda cell: cell.model):
        rows = [("Prompt", f"--{axis}", "Winner", "Split, a GPU", "Unsplit, a GPU")]
        for cell in group:
            limit = f"{getattr(cell.limits, f'{axis}_ms'):,g} ms"
            sides = _describe(cell.split), _describe(cell.unsplit)
            rows.append((f"{cell.prompt_tokens:,}", limit, cell.verdict, *sides))
        lines += [model, *map(str.rstrip, align_columns(rows))]
    return lines


def _describe(side: Side) -> str:
    return f"{side.requests_per_gpu_second:.3g}/s ({side.layout.name})" if side.layout else "none"
