import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from baton.balance.settings import Rules
from baton.bench.report.summary import LatencyLimits
from baton.bench.workloads.synthetic import (
    Fixed,
    LengthRange,
    MultiTurn,
    SharedPrefix,
    Shifting,
    TrafficPhase,
)
from baton.bench.workloads.workload import (
    RequestSpec,
    Segment,
    Workload,
    arrival_times,
    closed_loop,
    open_loop,
)
from baton.planner.cluster import Cluster
from baton.planner.profile import find_profile, read_profile
from baton.planner.result import simulate
from baton.planner.scenario import ClusterLayout, Scenario
from baton.planner.worker_type import WorkerType

H100 = read_profile(find_profile("h100-llama-3.1-8b"))
UNSPLIT, SPLIT = ClusterLayout("unsplit", 0, 2, 8192), ClusterLayout("fixed", 1, 1, 8192)
PROMPT_HEAVY = TrafficPhase(40, 7, LengthRange(8000, 12000), LengthRange(50, 150))
OUTPUT_HEAVY = TrafficPhase(100, 6, LengthRange(200, 600), LengthRange(2000, 4000))


def scenario(workload, num_kv_blocks=H100.engine.num_blocks, max_batch_size=256, **changes):
    usual = {
        "types": {1: WorkerType(H100, num_kv_blocks, max_batch_size)},
        "limits": LatencyLimits(2000, 25),
        "rules": Rules(ttft=2000, itl=25),
        "link_bytes_per_second": 50e9,
        "prefix_caching": False,
    }
    return Scenario(workload=workload, **usual | changes)


def played(case, layout):
    cluster = Cluster(case, layout)
    cluster.run()
    assert all(worker.pool.num_available == worker.pool.num_blocks for worker in cluster.workers)
    assert [request.tokens for request in cluster.done] == [
        request.spec.output_tokens for request in cluster.done
    ]
    assert len(cluster.done) == len(case.workload.requests)
    return cluster


def timings(cluster):
    requests = sorted(cluster.done, key=lambda request: request.index)
    return [x for t in requests for x in (t.first_at, t.last_at, t.longest_pause or 0)]


@pytest.mark.slow
def test_fast_forwarding_changes_no_requests_times():
    preemptions = moves = 0
    for seed in range(36):
        draw, caching = random.Random(seed), seed % 4 == 0
        lengths = {"input_tokens": LengthRange(1, 400), "output_tokens": LengthRange(1, 150)}
        dataset = (
            SharedPrefix(prefix_tokens=LengthRange(40, 200), **lengths)
            if caching
            else Fixed(**lengths)
        )
        requests = replace(dataset, requests=50).sample(seed)
        case = scenario(
            open_loop(requests, arrival_times(50, draw.choice([15, 60, 300]), "poisson", seed)),
            rules=Rules(ttft=50, itl=7, interval_seconds=0.1, patience_seconds=0),
            num_kv_blocks=draw.choice([30, 60, 2000]),
            max_batch_size=draw.choice([4, 64]),
            link_bytes_per_second=draw.choice([2e9, 50e9]),
            prefix_caching=caching,
        )
        kind, count = [("unsplit", 0), ("fixed", 1), ("balancer", 2)][seed % 3]
        layout = ClusterLayout(kind, count, 3 - count, draw.choice([64, 512]))
        quick, exact = played(case, layout), played(replace(case, exact=True), layout)
        assert timings(quick) == pytest.approx(timings(exact)), seed
        preemptions += sum(worker.scheduler.preemptions for worker in quick.workers)
        moves += len(quick.moves)
    assert preemptions > 20
    assert moves > 3


def test_a_lone_request_takes_what_was_measured():
    workload = Workload((RequestSpec((Segment("a", 1024),), 33),))
    (whole,) = played(scenario(workload), UNSPLIT).done
    http = 3.5e-3
    assert (whole.ttft - http, whole.mean_itl) == pytest.approx((24.63e-3, 5.59e-3), rel=0.02)
    # 128 KiB a token, at 1 GB/s, between the first token and the second.
    (split,) = played(scenario(workload, link_bytes_per_second=1e9), SPLIT).done
    assert split.longest_pause == pytest.approx(1024 * 2**17 / 1e9 + 5.59e-3, rel=0.01)


@pytest.mark.parametrize(("row", "concurrency", "error"), [(0, 12, 0.043), (1, 1, 0.028)])
def test_its_error_on_h100_figures_that_it_was_not_fitted_to(row, concurrency, error):
    measured = json.loads(find_profile("h100-llama-3.1-8b").read_text())["prefill"][row]
    draw = random.Random(1)  # as `baton bench engine` draws its prompts
    requests = [RequestSpec((Segment(str(n), draw.randint(500, 4000)),), 1) for n in range(12)]
    case = scenario(closed_loop(requests, concurrency))
    seconds = simulate(case, ClusterLayout("unsplit", 0, 1, 8192)).seconds
    rate = sum(request.input_tokens for request in requests) / seconds
    assert rate / measured["tokens_per_second"] - 1 == pytest.approx(error, abs=0.005)


def first_tokens(profile, *requests):
    """Of requests given as (arrival, prompt tokens, output tokens), on one unsplit worker."""
    specs = [RequestSpec((Segment(str(at), n),), out, at) for at, n, out in requests]
    case = scenario(Workload(tuple(specs)), types={1: WorkerType(profile, 9000, 256)})
    done = played(case, ClusterLayout("unsplit", 0, 1, 1024)).done
    return [request.first_at for request in sorted(done, key=lambda request: request.index)]


def test_on_a_gpu_a_prompt_misses_the_step_that_is_already_launched():
    # The long prompt has two steps, and the second has room for the short one.
    requests = (0, 1500, 1), (0.01, 100, 1)
    long, short = first_tokens(H100, *requests)
    assert short - long == pytest.approx(H100.times.step(0, 0, [(0, 100)], sustained=True))
    long, short = first_tokens(
        replace(H100, engine=structs.replace(H100.engine, device="cpu")), *requests
    )
    assert short == long


def test_a_prompt_takes_the_next_step_if_none_could_be_launched_ahead():
    first, second = first_tokens(H100, (0, 1000, 1), (0.01, 100, 1))
    assert second - first == pytest.approx(H100.times.step(0, 0, [(0, 100)], sustained=True))


@pytest.mark.parametrize(("share", "steps"), [(0.5, 1), (0.9, 2)])
def test_a_long_decode_step_keeps_the_next_one_open_until_near_its_end(made_up, share, steps):
    profile, step = read_profile(Path(made_up(1))), 0.041
    stream, prompt = first_tokens(profile, (0, 32, 20), ((3 + share) * step, 32, 1))
    assert (prompt - stream) / step == pytest.approx(3 + steps, abs=0.05)


def test_a_long_prompt_stalls_a_stream_only_when_they_share_a_worker():
    streams = [RequestSpec((Segment(name, 32),), 200, 0) for name in "ab"]
    case = scenario(Workload((*streams, RequestSpec((Segment("long", 8000),), 1, 0.3))))
    assert simulate(case, UNSPLIT).pause_ms.max == pytest.approx(217, rel=0.02)
    assert simulate(case, SPLIT).pause_ms.max < 15


def test_turns_wait_for_each_other_and_find_their_prefix():
    workload = closed_loop(MultiTurn(conversations=6, turns=3).sample(0), 4)
    case = scenario(workload, prefix_caching=True)
    requests = {
        request.index: request for request in played(case, ClusterLayout("fixed", 3, 1, 8192)).done
    }
    for request in requests.values():
        assert sum(other.due <= request.due < other.last_at for other in requests.values()) <= 4
        if request.spec.after is not None:
            assert request.due >= requests[request.spec.after].last_at
            assert request.cached_tokens >= 600


@pytest.mark.slow
def test_the_balancer_beats_every_fixed_ratio_on_shifting_traffic():
    requests = Shifting(phase=(PROMPT_HEAVY, OUTPUT_HEAVY), ramp_seconds=10).sample(0)
    case = scenario(Workload(tuple(requests)))
    fixed = max(
        simulate(case, ClusterLayout("fixed", n, 4 - n, 2048)).good_share for n in (1, 2, 3)
    )
    balanced = simulate(case, ClusterLayout("balancer", 3, 1, 2048))
    assert [move.prefill for move in balanced.moves] == [2, 1]
    assert balanced.good_share > 1.1 * fixed


@pytest.mark.parametrize(("phase", "prefill"), [(PROMPT_HEAVY, 3), (OUTPUT_HEAVY, 1)])
@pytest.mark.parametrize("load", [0.3, 1, 2])
def test_on_steady_traffic_the_balancer_moves_none(phase, prefill, load):
    requests = Shifting(phase=(replace(phase, seconds=60, rate=phase.rate * load),)).sample(1)
    case = scenario(Workload(tuple(requests)))
    assert not simulate(case, ClusterLayout("balancer", prefill, 4 - prefill, 2048)).moves
