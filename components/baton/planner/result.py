"""The figures of one simulated layout."""

import gc
from collections import Counter

import msgspec
import numpy as np

from baton.bench.summary import Spread, spread_of
from baton.planner.cluster import Fleet, MadeMove
from baton.planner.scenario import Layout, Scenario

_SLICES = 40


class Result(msgspec.Struct, frozen=True, kw_only=True):
    layout: Layout
    good_requests_per_second: float
    good_share: float
    good_share_by_group: dict[str, float]
    good_share_over_time: list[tuple[float, float]]  # by when the requests were due
    seconds: float  # to the last token
    output_tokens_per_second: float
    cached_tokens: int
    preemptions: int
    ttft_ms: Spread | None
    request_itl_ms: Spread | None
    pause_ms: Spread | None
    moves: list[MadeMove]


def simulate(scenario: Scenario, layout: Layout) -> Result:
    fleet = Fleet(scenario, layout)
    gc.disable()  # it would walk every waiting prompt, token by token, again and again
    try:
        fleet.run()
    finally:
        gc.enable()
    calls, trips = scenario.workload.calls, fleet.done
    assert len(trips) == len(calls), f"{layout.name}: requests were left waiting"
    good = [trip for trip in trips if scenario.limits.met_by(trip)]
    seconds = max(trip.last_at for trip in trips)
    # A backlog costs a layout its late requests, and should not also stretch the divisor.
    arrivals = [call.arrival for call in calls if call.arrival is not None and call.after is None]
    span = max(arrivals) if len(arrivals) == len(calls) else 0
    sent, met = Counter(call.group for call in calls), Counter(trip.call.group for trip in good)
    return Result(
        layout=layout,
        good_requests_per_second=len(good) / (span or seconds),
        good_share=len(good) / len(calls),
        good_share_by_group={group: met[group] / n for group, n in sent.items() if group},
        good_share_over_time=_over_time([each.due for each in trips], [each.due for each in good]),
        seconds=seconds,
        output_tokens_per_second=sum(trip.tokens for trip in trips) / seconds,
        cached_tokens=sum(trip.cached_tokens for trip in trips),
        preemptions=sum(worker.scheduler.preemptions for worker in fleet.workers),
        ttft_ms=spread_of(trip.ttft for trip in trips),
        request_itl_ms=spread_of(trip.mean_gap for trip in trips),
        pause_ms=spread_of(trip.longest_pause for trip in trips),
        moves=fleet.moves,
    )


def _over_time(due: list[float], good: list[float]) -> list[tuple[float, float]]:
    totals, edges = np.histogram(due, _SLICES)
    middles = (edges[1:] + edges[:-1]) / 2
    slices = zip(middles, np.histogram(good, edges)[0], totals, strict=True)
    return [(float(middle), float(met / total)) for middle, met, total in slices if total]
