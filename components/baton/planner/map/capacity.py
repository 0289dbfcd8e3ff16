"""The highest steady rate of requests that any of some layouts sustains within the limits."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from baton.bench.report.summary import LatencyLimits
from baton.bench.workloads.synthetic import Fixed
from baton.bench.workloads.workload import MAX_REQUESTS, arrival_times, open_loop
from baton.planner.map.ceiling import ceiling
from baton.planner.result import play
from baton.planner.scenario import ClusterLayout, Scenario
from baton.planner.simulated_request import SimulatedRequest

GOOD_SHARE = 0.9
RATE_STEP = 1.02  # from one rung of the ladder of rates to the next
_LOWEST_RATE = 0.01  # requests a second
_FIRST_STRIDE = 16  # rungs below the ceiling, where a layout usually holds
_MAX_WAIT_GROWTH = 0.02  # seconds for each second, which is the share of load above capacity


class Capacity(NamedTuple):
    requests_per_second: float
    layout: ClusterLayout | None  # None if even the lowest rate misses the limits


@dataclass(frozen=True)
class SteadyTraffic:
    """Poisson arrivals, with the same draws at every rate and for every layout."""

    scenario: Scenario  # its workload and limits are not used
    dataset: Fixed
    seconds: float
    seed: int
    min_requests: int

    def ceiling(self, layout: ClusterLayout, limits: LatencyLimits) -> float:
        prompt, output = self.dataset.input_tokens.low, self.dataset.output_tokens
        itl = limits.itl_ms / 1e3 if limits.itl_ms else math.inf
        return ceiling(self.scenario.types, layout, prompt, output, itl)

    def sustained(
        self, layout: ClusterLayout, rate: float, limits: Sequence[LatencyLimits]
    ) -> list[bool]:
        """For each of `limits`."""
        count = min(max(round(rate * self.seconds), self.min_requests), MAX_REQUESTS)
        specs = replace(self.dataset, requests=count).sample(self.seed)
        workload = open_loop(specs, arrival_times(count, rate, "poisson", self.seed))
        done = play(replace(self.scenario, workload=workload), layout).done
        requests = sorted(done, key=lambda request: request.index)
        # The first requests meet idle workers, and the last ones no later arrivals.
        middle, keeps_up = requests[count // 4 : -count // 4], _keeps_up(requests[count // 4 :])
        return [
            keeps_up and sum(map(each.met_by, middle)) >= GOOD_SHARE * len(middle)
            for each in limits
        ]


def _keeps_up(requests: Sequence[SimulatedRequest]) -> bool:
    """A backlog that grows slowly could stay within the limits for as long as the run lasts."""
    # A split request waits for room on a decode worker after its first token.
    waits = [request.ttft + (request.longest_pause or 0) for request in requests]
    fit = statistics.linear_regression([request.due for request in requests], waits)
    return fit.slope <= _MAX_WAIT_GROWTH


def capacities(
    traffic: SteadyTraffic, layouts: Sequence[ClusterLayout], limits: Sequence[LatencyLimits]
) -> list[Capacity]:
    """For each of `limits`, from the strictest on. The best so far also meets the looser ones.

    A layout that fails one rung above the best so far is done with, and so it is for each
    looser limit that it missed there too.
    """
    verdicts: dict[ClusterLayout, dict[int, list[bool]]] = {layout: {} for layout in layouts}

    def holds(layout: ClusterLayout, index: int, rung: int) -> bool:
        known = verdicts[layout]
        if any(lower <= rung and not met[index] for lower, met in known.items()):
            return False
        if rung not in known:
            known[rung] = traffic.sustained(layout, _rate(rung), limits)
        return known[rung][index]

    found, top, winner = [], -1, None
    for index, each in enumerate(limits):
        ceilings = {layout: traffic.ceiling(layout, each) for layout in layouts}
        # The most promising go first, so that the others fail at once or need no run at all.
        for layout in sorted(layouts, key=lambda layout: -ceilings[layout]):
            high = _rung_above(ceilings[layout])
            if (rung := highest_rung(functools.partial(holds, layout, index), top, high)) > top:
                top, winner = rung, layout
        found.append(Capacity(_rate(top) if winner else 0, winner))
    return found


def highest_rung(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The last one between `low` and `high` that holds, or else `low`."""
    if high - low <= 1 or not holds(low + 1):
        return low
    low, stride = low + 1, _FIRST_STRIDE
    while high - low > 1:
        middle = max((low + high) // 2, high - stride)
        low, high = (middle, high) if holds(middle) else (low, middle)
        stride *= 2
    return low


def _rung_above(rate: float) -> int:
    return math.floor(math.log(max(rate / _LOWEST_RATE, 1), RATE_STEP)) + 1


def _rate(rung: int) -> float:
    return _LOWEST_RATE * RATE_STEP**rung
