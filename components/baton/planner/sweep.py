"""Searches the layouts for the best of each kind, by simulating several at a time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from baton.balance.settings import Rules
from baton.bench.report.progress import Progress
from baton.planner.parallel import run_all
from baton.planner.result import Result, simulate
from baton.planner.scenario import ClusterLayout, Scenario

_COARSE_RATIOS = 5

_Results = Mapping[ClusterLayout, Result]


def sweep(
    scenario: Scenario, layouts: Sequence[ClusterLayout], jobs: int, *, coarse: bool = False
) -> list[Result]:
    """The results of `layouts`, and then of the balancer, which starts from the best ratio.

    With `coarse`, each pair of sizes gets a few ratios, and then more around the best of them.
    """
    families: dict[tuple[int, int], list[ClusterLayout]] = {}
    for layout in layouts:
        if layout.kind == "fixed":
            families.setdefault(layout.sizes, []).append(layout)
    first = [layout for layout in layouts if layout.kind != "fixed"]
    for family in families.values():
        first += _spread(family) if coarse else family
    starts = [
        starts for family in families.values() if (starts := _movable(family, scenario.rules))
    ]
    results: dict[ClusterLayout, Result] = {}
    simulate_all = partial(run_all, partial(simulate, scenario))
    with Progress("simulating", len(first) + len(starts), "layout") as progress:
        for result in simulate_all(first, jobs):
            results[result.layout] = result
            progress.advance()
        while closer := [each for family in families.values() for each in _closer(family, results)]:
            progress.show_phase(f"{len(closer)} more around the best ratios")
            results |= {result.layout: result for result in simulate_all(closer, jobs)}
        balancers = [_balancer(allowed, results) for allowed in starts]
        for result in simulate_all(balancers, jobs):
            results[result.layout] = result
            progress.advance()
    return [results[layout] for layout in (*layouts, *balancers) if layout in results]


def best(results: Iterable[Result]) -> Result:
    """Of those with equal goodput, the one whose slowest first tokens come soonest."""
    return max(
        results,
        key=lambda result: (
            result.good_requests_per_second,
            -result.ttft_ms.p99 if result.ttft_ms else 0,
        ),
    )


def _spread(family: list[ClusterLayout]) -> list[ClusterLayout]:
    last = len(family) - 1
    indices = {round(last * n / (_COARSE_RATIOS - 1)) for n in range(_COARSE_RATIOS)}
    return [family[index] for index in sorted(indices)]


def _closer(family: list[ClusterLayout], results: _Results) -> list[ClusterLayout]:
    """The ratios halfway from the best so far to its nearest simulated neighbours."""

    def merit(index: int) -> tuple[float, float]:
        # Where no request meets the limits, throughput still rises toward the right ratio.
        result = results[family[index]]
        return result.good_requests_per_second, result.output_tokens_per_second

    done = [index for index, layout in enumerate(family) if layout in results]
    peak = max(done, key=merit)
    place = done.index(peak)
    neighbours = done[max(place - 1, 0) : place + 2]
    return [family[(peak + index) // 2] for index in neighbours if abs(peak - index) > 1]


def _movable(family: list[ClusterLayout], rules: Rules) -> list[ClusterLayout]:
    """The ratios that the balancer can start from. A worker keeps its size when it moves."""
    return [
        layout
        for layout in family
        if layout.prefill_size == layout.decode_size and layout.keeps_minimums(rules)
    ]


def _balancer(allowed: list[ClusterLayout], results: _Results) -> ClusterLayout:
    simulated = [results[layout] for layout in allowed if layout in results]
    start = best(simulated).layout if simulated else allowed[len(allowed) // 2]
    return replace(start, kind="balancer")
