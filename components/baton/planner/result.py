"""The figures of one simulated layout."""

import gc
from collections import Counter

import msgspec
import numpy as np

from baton.bench.report.summary import Spread, spread_of
from baton.planner.cluster import Cluster, MadeMove
from baton.planner.scenario import ClusterLayout, Scenario

_SLICES = 40


class Result(msgspec.Struct, frozen=True, kw_only=True):
    layout: ClusterLayout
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


def simulate(scenario: Scenario, layout: ClusterLayout) -> Result:
    cluster = Cluster(scenario, layout)
    gc.disable()  # it would walk every waiting prompt, token by token, again and again
    try:
        cluster.run()
    finally:
        gc.enable()
    calls, requests = scenario.workload.calls, cluster.done
    assert len(requests) == len(calls), f"{layout.name}: requests were left waiting"
    good = [request for request in requests if scenario.limits.met_by(request)]
    seconds = max(request.last_at for request in requests)
    # A backlog costs a layout its late requests, and should not also stretch the divisor.
    arrivals = [call.arrival for call in calls if call.arrival is not None and call.after is None]
    span = max(arrivals) if len(arrivals) == len(calls) else 0
    sent, met = (
        Counter(call.group for call in calls),
        Counter(request.call.group for request in good),
    )
    return Result(
        layout=layout,
        good_requests_per_second=len(good) / (span or seconds),
        good_share=len(good) / len(calls),
        good_share_by_group={group: met[group] / n for group, n in sent.items() if group},
        good_share_over_time=_over_time(
            [each.due for each in requests], [each.due for each in good]
        ),
        seconds=seconds,
        output_tokens_per_second=sum(request.tokens for request in requests) / seconds,
        cached_tokens=sum(request.cached_tokens for request in requests),
        preemptions=sum(worker.scheduler.preemptions for worker in cluster.workers),
        ttft_ms=spread_of(request.ttft for request in requests),
        request_itl_ms=spread_of(request.mean_gap for request in requests),
        pause_ms=spread_of(request.longest_pause for request in requests),
        moves=cluster.moves,
    )


def _over_time(due: list[float], good: list[float]) -> list[tuple[float, float]]:
    totals, edges = np.histogram(due, _SLICES)
    middles = (edges[1:] + edges[:-1]) / 2
    slices = zip(middles, np.histogram(good, edges)[0], totals, strict=True)
    return [(float(middle), float(met / total)) for middle, met, total in slices if total]
