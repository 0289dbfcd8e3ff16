"""The highest steady rate of requests that any of some layouts sustains within the limits."""

import functools
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from baton.bench.report.summary import LatencyLimits
from baton.bench.workloads.synthetic import Fixed
from baton.bench.workloads.workload import MAX_REQUESTS, arrival_times, open_loop
from baton.planner.result import play
from baton.planner.scenario import ClusterLayout, Scenario
from baton.planner.simulated_request import SimulatedRequest

GOOD_SHARE = 0.9
RATE_STEP = 1.02  # from one rung of the ladder of rates to the next
_LOWEST_RATE = 0.01  # requests a second
_MAX_STRIDE = 32  # rungs, which nearly double the rate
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

    # In rising order, each layout would beat the one before it, and so need a climb of its own.
    shuffled = random.Random(0).sample(layouts, len(layouts))
    found, top, winner = [], -1, None
    for index in range(len(limits)):
        for layout in [winner, *shuffled] if winner else shuffled:
            if (rung := highest_rung(functools.partial(holds, layout, index), top)) > top:
                top, winner = rung, layout
        found.append(Capacity(_rate(top) if winner else 0, winner))
    return found


def highest_rung(holds: Callable[[int], bool], low: int) -> int:
    """The last one above `low` that holds, or else `low`. It climbs in strides, then bisects."""
    stride = 1
    while holds(low + stride):
        low, stride = low + stride, min(2 * stride, _MAX_STRIDE)
    high = low + stride
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _rate(rung: int) -> float:
    return _LOWEST_RATE * RATE_STEP**rung
