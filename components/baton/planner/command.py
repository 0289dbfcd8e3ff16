"""`baton plan`: from its flags to layouts, and from their results to a table, a file and a plot."""

import argparse
import dataclasses
import os
import signal

from baton.balance.settings import Rules
from baton.bench.interruption import INTERRUPTED_STATUS
from baton.bench.report.files import check_outputs, json_settings, write_json
from baton.bench.report.summary import LatencyLimits
from baton.bench.workloads.flags import dataset_from, workload_from
from baton.bench.workloads.workload import Workload, describe, reusable_tokens
from baton.errors import BatonError
from baton.graph.plan.hardware import find_hardware
from baton.planner.profile import Profile, find_profile, read_profile
from baton.planner.report import recommended, render
from baton.planner.scenario import ClusterLayout, Scenario
from baton.planner.sweep import sweep
from baton.runtime.lifecycle import STOP_SIGNALS
from baton.settings.schema.setting import settings_of

_UNSPLIT_BUDGETS = 6  # each half of the last


def run(arguments: argparse.Namespace) -> None:
    for number in STOP_SIGNALS:  # they raise KeyboardInterrupt, which ends every simulation
        signal.signal(number, signal.default_int_handler)
    try:
        _plan(arguments)
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED_STATUS) from None


def _plan(arguments: argparse.Namespace) -> None:
    path = find_profile(arguments.step_times)
    profile = read_profile(path)
    check_outputs(
        arguments.json, arguments.plot, {"--step-times": path, "--trace": arguments.trace}
    )
    dataset = dataset_from(arguments)
    scenario = _scenario(arguments, profile, workload_from(dataset, arguments))
    layouts = _layouts(arguments, scenario)
    title = _title(scenario)
    print(f"{title}\n{describe(scenario.workload)}", flush=True)
    results = sweep(scenario, layouts, arguments.jobs or find_hardware(os.environ).cores)
    print(f"\n{render(results)}", flush=True)
    if arguments.json:
        values = vars(arguments) | dataclasses.asdict(dataset) | dataclasses.asdict(scenario.rules)
        values |= {name: getattr(scenario, name) for name in ("max_batch_size", "num_kv_blocks")}
        choice = recommended(results)
        content = {
            "simulated": True,
            "step_times": profile.description,
            "settings": json_settings(values),
            "results": results,
            "recommended": choice.layout if choice.good_share else None,
        }
        write_json(arguments.json, "baton-plan", content)
    if arguments.plot:
        from baton.planner.plot import write_plot  # an extra, and slow to import

        write_plot(arguments.plot, title, results)


def _scenario(arguments: argparse.Namespace, profile: Profile, workload: Workload) -> Scenario:
    given = {
        setting.name: setting.convert(text, setting.flag)
        for setting in settings_of(Rules)
        if (text := getattr(arguments, setting.name)) is not None
    }
    rules, engine = Rules(**given), profile.engine
    blocks = arguments.num_kv_blocks or engine.num_blocks or 0
    max_tokens = min(engine.max_seq_len, blocks * engine.layout.block_size)
    longest = max(request.input_tokens + request.output_tokens for request in workload.requests)
    if longest > max_tokens:
        raise BatonError(
            f"a request has {longest:,} tokens, and a worker's context and KV cache "
            f"hold {max_tokens:,}; shorten it (for a trace, with --max-input-tokens)"
        )
    shares_prefixes = max(reusable_tokens(workload.requests)) >= engine.layout.block_size
    return Scenario(
        profile=profile,
        workload=workload,
        workers=arguments.gpus,
        limits=LatencyLimits(rules.ttft, rules.itl, arguments.pause),
        rules=rules,
        num_kv_blocks=blocks,
        max_batch_size=arguments.max_batch_size or engine.max_batch_size,
        link_bytes_per_second=arguments.link_speed * 1e9,
        prefix_caching=shares_prefixes or arguments.exact,
        exact=arguments.exact,
    )


def _layouts(arguments: argparse.Namespace, scenario: Scenario) -> list[ClusterLayout]:
    workers, rules = scenario.workers, scenario.rules
    measured = scenario.profile.engine.max_num_tokens
    halves = [measured // 2**n for n in range(_UNSPLIT_BUDGETS)]
    budgets = [budget for budget in halves if budget >= scenario.max_batch_size] or [measured]
    counts = sorted(set(arguments.prefill_workers or range(1, workers)))
    if counts and counts[-1] >= workers:
        raise BatonError(f"--prefill-workers {counts[-1]} leaves none of {workers} for decode")
    if counts and not any(rules.min_prefill <= n <= workers - rules.min_decode for n in counts):
        raise BatonError("no ratio has both --min-prefill and --min-decode workers")
    unsplit_budgets = sorted(set(arguments.unsplit_tokens or budgets))
    split_budget = arguments.max_num_tokens or measured
    unsplit = [ClusterLayout("unsplit", 0, workers, budget) for budget in unsplit_budgets]
    return unsplit + [ClusterLayout("fixed", n, workers - n, split_budget) for n in counts]


def _title(scenario: Scenario) -> str:
    limits = scenario.limits
    pause = f", {limits.pause_ms:,g} ms for a pause" if limits.pause_ms else ""
    return (
        f"Simulated: {scenario.workers} x {scenario.profile.description}\n"
        f"Limits: {limits.ttft_ms:,g} ms to the first token, "
        f"{limits.itl_ms:,g} ms between tokens{pause}"
    )
