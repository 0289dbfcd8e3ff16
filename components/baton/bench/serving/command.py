"""`baton bench`: from its flags to targets, and from their runs to a table, a file and a plot."""

import argparse
import dataclasses
import secrets

from baton.bench.interruption import INTERRUPTED_STATUS, run_until_interrupted
from baton.bench.jobs import ModelOptions
from baton.bench.report.files import check_outputs, cpu_threads, json_settings, write_json
from baton.bench.report.summary import LatencyLimits, RunReport, build_report
from baton.bench.report.table import render_table
from baton.bench.serving.client import RequestOptions
from baton.bench.serving.runner import Runner
from baton.bench.serving.target_flags import api_key, model_from, servers_from
from baton.bench.serving.targets import BaselineTarget, GraphTarget, RunConfig, Target
from baton.bench.workloads.flags import Dataset, dataset_from, workload_from
from baton.bench.workloads.workload import Workload, describe, warm_up_for
from baton.errors import BatonError


def run(arguments: argparse.Namespace) -> None:
    arguments.prompts = arguments.prompts or "ids"
    if arguments.warm_up is None:
        arguments.warm_up = 2
    dataset = dataset_from(arguments)
    workload = workload_from(dataset, arguments)
    print(describe(workload), flush=True)
    if arguments.dry_run:
        return
    _check_flags(arguments, workload)
    if arguments.prompt_seed is None:
        arguments.prompt_seed = secrets.randbelow(2**31)  # so that no cache knows the prompts
    with model_from(arguments) as model:
        targets = _targets(arguments, model)
        runner = Runner(_run_config(arguments, workload), arguments.verbose)
        finished = run_until_interrupted(runner.run(targets, arguments.together))
    limits = LatencyLimits(arguments.ttft, arguments.itl, arguments.pause)
    reports = [build_report(run, workload.requests, limits) for run in runner.runs]
    settings = _settings(arguments, dataset, workload)
    if any(report.outcomes for report in reports):
        print(f"\n{render_table(reports)}", flush=True)
        if arguments.json:
            content = {"settings": settings, "interrupted": not finished, "runs": reports}
            content["calls"] = _request_records(workload)
            write_json(arguments.json, "baton-bench", content)
    if arguments.plot and any(report.summary.completed for report in reports):
        from baton.bench.report.plot import write_plot  # an extra, and slow to import

        write_plot(arguments.plot, describe(workload), reports, limits)
    if not finished:
        raise SystemExit(INTERRUPTED_STATUS)
    if problems := [f"{report.name}: {text}" for report in reports if (text := _problem(report))]:
        raise BatonError("; ".join(problems))


def _check_flags(arguments: argparse.Namespace, workload: Workload) -> None:
    if arguments.peer and any(request.arrival is not None for request in workload.requests):
        raise BatonError("--peer needs a closed loop, since `generate` takes no request midway")
    for name in ("shape", "dtype", "device"):
        if getattr(arguments, name) and not (arguments.graph or arguments.peer):
            raise BatonError(f"--{name} is for --graph and --peer; a running server has its own")
    for name in ("numerics", "quantization", "kv-cache-dtype"):
        if getattr(arguments, name.replace("-", "_")) and not arguments.graph:
            raise BatonError(f"--{name} is for --graph; a running server has its own")
    check_outputs(arguments.json, arguments.plot, {"--trace": arguments.trace})


def _run_config(arguments: argparse.Namespace, workload: Workload) -> RunConfig:
    options = RequestOptions(arguments.prompts, arguments.extra_body, arguments.timeout, api_key())
    warm_up = warm_up_for(workload, arguments.warm_up)
    return RunConfig(workload, warm_up, arguments.prompt_seed, arguments.tokenizer, options)


def _targets(arguments: argparse.Namespace, model: str | None) -> list[Target]:
    targets: list[Target] = [*servers_from(arguments, model)]
    if arguments.peer:
        graphs = [target for target in targets if isinstance(target, GraphTarget)]
        targets.append(BaselineTarget(_baseline_model(arguments, model, graphs), cpu_threads()))
    return targets


def _baseline_model(
    arguments: argparse.Namespace, model: str | None, graphs: list[GraphTarget]
) -> ModelOptions:
    if graphs:
        settings = graphs[0].worker.settings
        return ModelOptions(*(getattr(settings, name) for name in ModelOptions.__struct_fields__))
    if model is None:
        raise BatonError("--peer needs a model: give --model, --shape or --graph")
    return ModelOptions.from_flags(arguments, model)


def _settings(
    arguments: argparse.Namespace, dataset: Dataset, workload: Workload
) -> dict[str, object]:
    """The flags, with the defaults that took effect."""
    values = vars(arguments) | dataclasses.asdict(dataset)
    if any(request.arrival is None for request in workload.requests):
        values["concurrency"] = workload.concurrency
    return json_settings(values)


def _request_records(workload: Workload) -> list[dict[str, object]]:
    names = ("input_tokens", "output_tokens", "arrival", "after", "group")
    return [{name: getattr(request, name) for name in names} for request in workload.requests]


def _problem(report: RunReport) -> str | None:
    failed = report.summary.failed
    return report.failure or (f"{failed} of {len(report.outcomes)} failed" if failed else None)
