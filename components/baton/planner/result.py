"""The figures of one simulated layout."""

import gc
from collections import Counter

import msgspec
import numpy as np

from baton.bench.report.summary import Distribution, distribution_ms
from baton.planner.cluster import Cluster, RecordedMove
from baton.planner.scenario import ClusterLayout, Scenario
from baton.planner.simulated_request import SimulatedRequest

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
    ttft_ms: Distribution | None
    request_itl_ms: Distribution | None
    pause_ms: Distribution | None
    moves: list[RecordedMove]


def play(scenario: Scenario, layout: ClusterLayout) -> Cluster:
    cluster = Cluster(scenario, layout)
    gc.disable()  # each collection would visit every token of every waiting prompt
    try:
        cluster.run()
    finally:
        gc.enable()
    num_sent = len(scenario.workload.requests)
    assert len(cluster.done) == num_sent, f"{layout.name}: requests were left waiting"
    return cluster


def simulate(scenario: Scenario, layout: ClusterLayout) -> Result:
    cluster = play(scenario, layout)
    specs, requests = scenario.workload.requests, cluster.done
    good = [request for request in requests if scenario.limits.met_by(request)]
    seconds = max(request.last_at for request in requests)
    # Goodput is over the time of the arrivals, not of the run: a backlog already makes requests
    # late, and should not count twice.
    arrivals = [spec.arrival for spec in specs if spec.arrival is not None and spec.after is None]
    arrival_seconds = max(arrivals) if len(arrivals) == len(specs) else 0
    sent = Counter(spec.group for spec in specs)
    met = Counter(request.spec.group for request in good)
    return Result(
        layout=layout,
        good_requests_per_second=len(good) / (arrival_seconds or seconds),
        good_share=len(good) / len(specs),
        good_share_by_group={group: met[group] / n for group, n in sent.items() if group},
        good_share_over_time=_over_time(requests, good),
        seconds=seconds,
        output_tokens_per_second=sum(request.tokens for request in requests) / seconds,
        cached_tokens=sum(request.cached_tokens for request in requests),
        preemptions=sum(worker.scheduler.preemptions for worker in cluster.workers),
        ttft_ms=distribution_ms(request.ttft for request in requests),
        request_itl_ms=distribution_ms(request.mean_itl for request in requests),
        pause_ms=distribution_ms(request.longest_pause for request in requests),
        moves=cluster.moves,
    )


def _over_time(
    requests: list[SimulatedRequest], good: list[SimulatedRequest]
) -> list[tuple[float, float]]:
    totals, edges = np.histogram([request.due for request in requests], _SLICES)
    good_counts, _ = np.histogram([request.due for request in good], edges)
    middles = (edges[1:] + edges[:-1]) / 2
    slices = zip(middles, good_counts, totals, strict=True)
    return [(float(middle), float(met / total)) for middle, met, total in slices if total]
