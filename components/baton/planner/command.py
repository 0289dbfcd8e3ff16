"""`baton plan`: from its flags to layouts, and from their results to a table, files and a plot."""

import argparse
import dataclasses
import os
import signal
from collections.abc import Callable, Sequence

from baton.balance.settings import Rules
from baton.bench.interruption import INTERRUPTED_STATUS
from baton.bench.report.files import check_outputs, json_settings, write_json
from baton.bench.report.summary import LatencyLimits
from baton.bench.workloads.flags import Dataset, dataset_from, workload_from
from baton.bench.workloads.workload import Workload, describe, reusable_tokens
from baton.errors import BatonError
from baton.graph.plan.hardware import find_hardware
from baton.planner.graph_file import check_graph_flags, write_graph
from baton.planner.layouts import all_layouts, with_room_for, worker_types
from baton.planner.profile import Profile, find_profile, read_models
from baton.planner.report import collectives_note, recommended, render
from baton.planner.result import Result
from baton.planner.scenario import Scenario
from baton.planner.sweep import sweep
from baton.runtime.lifecycle import STOP_SIGNALS
from baton.settings.schema.setting import settings_of


def run(arguments: argparse.Namespace) -> None:
    run_interruptibly(_plan, arguments)


def run_interruptibly(
    work: Callable[[argparse.Namespace], None], arguments: argparse.Namespace
) -> None:
    for number in STOP_SIGNALS:  # they raise KeyboardInterrupt, which ends every simulation
        signal.signal(number, signal.default_int_handler)
    try:
        work(arguments)
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED_STATUS) from None


def _plan(arguments: argparse.Namespace) -> None:
    paths = [find_profile(name) for name in arguments.step_times]
    profiles, *others = read_models(paths)
    if others:
        raise BatonError(
            "--step-times must be of one model, number type and device, but there are both "
            f"{profiles[0].description} and {others[0][0].description}"
        )
    for path in paths:
        inputs = {"--step-times": path, "--trace": arguments.trace}
        check_outputs(arguments.json, arguments.plot, inputs)
    check_graph_flags(arguments.write_graph, arguments.model, [arguments.json, arguments.plot])
    dataset = dataset_from(arguments)
    scenario = _scenario(arguments, profiles, workload_from(dataset, arguments))
    layouts = all_layouts(arguments, scenario.types)
    ratios = [layout for layout in layouts if layout.kind == "fixed"]
    if ratios and not any(layout.keeps_minimums(scenario.rules) for layout in ratios):
        raise BatonError("no ratio has both --min-prefill and --min-decode workers")
    title = _title(arguments, scenario)
    notes = [
        _left_out(each, arguments.gpus) for each in profiles if each.size not in scenario.types
    ]
    print(title, describe(scenario.workload), *notes, sep="\n", flush=True)
    jobs = arguments.jobs or find_hardware(os.environ).cores
    coarse = len(scenario.types) > 1 and not arguments.prefill_workers
    results = sweep(scenario, layouts, jobs, coarse=coarse)
    print(f"\n{render(results)}", flush=True)
    if arguments.json:
        _write_json(arguments, dataset, scenario, results)
    if arguments.plot:
        from baton.planner.plot import write_plot  # an extra, and slow to import

        write_plot(arguments.plot, title, results)
    if arguments.write_graph:
        if not (choice := recommended(results)).good_share:
            raise BatonError(f"no layout is recommended, so {arguments.write_graph} is not written")
        write_graph(arguments.write_graph, arguments.model, scenario, choice.layout)
        print(f"Wrote {arguments.write_graph}")


def _scenario(
    arguments: argparse.Namespace, profiles: Sequence[Profile], workload: Workload
) -> Scenario:
    given = {
        setting.name: setting.convert(text, setting.flag)
        for setting in settings_of(Rules)
        if (text := getattr(arguments, setting.name)) is not None
    }
    rules, block_size = Rules(**given), profiles[0].engine.layout.block_size
    longest = max(request.input_tokens + request.output_tokens for request in workload.requests)
    return Scenario(
        types=with_room_for(longest, worker_types(arguments, profiles)),
        workload=workload,
        limits=LatencyLimits(rules.ttft, rules.itl, arguments.pause),
        rules=rules,
        link_bytes_per_second=arguments.link_speed * 1e9,
        prefix_caching=max(reusable_tokens(workload.requests)) >= block_size or arguments.exact,
        exact=arguments.exact,
    )


def _write_json(
    arguments: argparse.Namespace, dataset: Dataset, scenario: Scenario, results: Sequence[Result]
) -> None:
    limits = {
        size: {"max_batch_size": each.max_batch_size, "num_kv_blocks": each.num_kv_blocks}
        for size, each in scenario.types.items()
    }
    values = vars(arguments) | dataclasses.asdict(dataset) | dataclasses.asdict(scenario.rules)
    # These three keys hold one value each for their readers, however many sizes there are.
    values |= {"step_times": arguments.step_times[0], **limits[min(limits)]}
    choice = recommended(results)
    content = {
        "simulated": True,
        "step_times": scenario.description,
        "settings": json_settings(values | {"step_times_files": arguments.step_times}),
        "sizes": [{"size": size, **each} for size, each in limits.items()],
        "results": results,
        "recommended": choice.layout if choice.good_share else None,
    }
    write_json(arguments.json, "baton-plan", content)


def _left_out(profile: Profile, gpus: int) -> str:
    cause = "it is above --gpus" if profile.size > gpus else "it cannot hold the longest request"
    return f"Size {profile.size} is left out: {cause}."


def _title(arguments: argparse.Namespace, scenario: Scenario) -> str:
    limits = scenario.limits
    pause = f", {limits.pause_ms:,g} ms for a pause" if limits.pause_ms else ""
    title = (
        f"Simulated: {arguments.gpus} x {scenario.description}\n"
        f"Limits: {limits.ttft_ms:,g} ms to the first token, "
        f"{limits.itl_ms:,g} ms between tokens{pause}"
    )
    if max(scenario.types) == 1:
        return title
    note = collectives_note(arguments.collective_latency, arguments.collective_speed)
    return f"{title}\nSizes: {', '.join(map(str, scenario.types))}. {note}"
