"""Simulates every layout, several at a time."""

import multiprocessing
import signal
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

from baton.bench.report.progress import Progress
from baton.errors import BatonError
from baton.planner.result import Result, simulate
from baton.planner.scenario import ClusterLayout, Scenario

_inherited: list[Scenario] = []  # set once in each child, so that it is not pickled for each layout


def sweep(scenario: Scenario, layouts: Sequence[ClusterLayout], jobs: int) -> list[Result]:
    """The results of `layouts`, and then of the balancer, which starts from the best ratio."""
    rules = scenario.rules
    balancer_starts = [
        layout
        for layout in layouts
        if layout.kind == "fixed"
        and layout.prefill >= rules.min_prefill
        and layout.decode >= rules.min_decode
    ]
    results: dict[ClusterLayout, Result] = {}
    total = len(layouts) + (1 if balancer_starts else 0)
    with Progress("simulating", total, "layout") as progress:
        for result in _simulate_all(scenario, layouts, jobs):
            results[result.layout] = result
            progress.advance()
        ordered = [results[layout] for layout in layouts]
        if balancer_starts:
            start = best(results[layout] for layout in balancer_starts).layout
            ordered.append(simulate(scenario, replace(start, kind="balancer")))
            progress.advance()
    return ordered


def best(results: Iterable[Result]) -> Result:
    """Of those with equal goodput, the one whose slowest first tokens come soonest."""
    return max(
        results,
        key=lambda result: (
            result.good_requests_per_second,
            -result.ttft_ms.p99 if result.ttft_ms else 0,
        ),
    )


def _simulate_all(
    scenario: Scenario, layouts: Sequence[ClusterLayout], jobs: int
) -> Iterator[Result]:
    if min(jobs, len(layouts)) == 1:
        yield from (simulate(scenario, layout) for layout in layouts)
        return
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(min(jobs, len(layouts)), context, _init_process, (scenario,)) as pool:
        try:
            for future in as_completed([pool.submit(_simulate, layout) for layout in layouts]):
                yield future.result()
        except BrokenProcessPool:
            raise BatonError("a simulation was killed; if memory ran out, lower --jobs") from None
        except BaseException:
            for child in multiprocessing.active_children():
                child.kill()
            raise


def _init_process(scenario: Scenario) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _inherited.append(scenario)


def _simulate(layout: ClusterLayout) -> Result:
    return simulate(_inherited[0], layout)
