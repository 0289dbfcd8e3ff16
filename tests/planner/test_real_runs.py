"""The simulation beside the runs of `baton bench` on an H200 that docs/performance.md names.

The worker had `--max-num-tokens BUDGET --max-batch-size 256 --num-kv-blocks 9000`. A run's figures
are output tokens a second, the first token's median and tail, and the medians of a request's mean
between tokens and of its whole time, in ms. The planner's fitted constants come from the first two
runs. The median first tokens of the closed loop prompted its wait for each stream.
"""

import numpy as np
import pytest

from baton.balance.settings import Rules
from baton.bench.report.summary import LatencyLimits
from baton.bench.workloads.synthetic import Fixed, LengthRange
from baton.bench.workloads.workload import arrival_times, closed_loop, open_loop
from baton.planner.profile import find_profile, read_profile
from baton.planner.result import play
from baton.planner.scenario import ClusterLayout, Scenario
from baton.planner.worker_type import WorkerType


def sample(count, prompt, output):
    lengths = {"input_tokens": LengthRange(*prompt), "output_tokens": LengthRange(*output)}
    return Fixed(requests=count, **lengths).sample(0)


def arriving(rate, count, prompt, output):
    return open_loop(sample(count, prompt, output), arrival_times(count, rate, "poisson", 0))


SHORT = arriving(20, 200, (200, 800), (100, 300))
MEDIUM = arriving(8, 160, (1000, 4000), (100, 300))
LONG = arriving(1.5, 20, (8000, 16000), (50, 150))
CLOSED = closed_loop(sample(192, (1024, 1024), (128, 128)), 64)


@pytest.mark.parametrize(
    ("workload", "budget", "real"),
    [
        (MEDIUM, 1024, (1425, 111, 309.8, 9.359, 2079)),
        (SHORT, 1024, (3307, 30.26, 53.81, 5.914, 1253)),
        (CLOSED, 1024, (3438, 161.3, 1667, 16.58, 2322)),
        (CLOSED, 8192, (3364, 720.5, 1516, 13.6, 2421)),
        (LONG, 1024, (118.6, 817.8, 1986, 16.44, 2504)),
        (LONG, 8192, (119, 691.2, 1692, 16.86, 2361)),
    ],
)
def test_it_is_within_a_tenth_of_a_real_run(workload, budget, real):
    scenario = Scenario(
        types={1: WorkerType(read_profile(find_profile("h200-llama-3.1-8b")), 9000, 256)},
        workload=workload,
        limits=LatencyLimits(),
        rules=Rules(ttft=2000, itl=50),
        link_bytes_per_second=50e9,
        prefix_caching=False,
    )
    done = play(scenario, ClusterLayout("unsplit", 0, 1, budget)).done
    tail = 90 if workload is LONG else 99
    simulated = (
        sum(request.tokens for request in done) / max(request.last_at for request in done),
        *np.percentile([request.ttft * 1e3 for request in done], [50, tail]),
        np.median([request.mean_itl * 1e3 for request in done]),
        np.median([(request.last_at - request.due) * 1e3 for request in done]),
    )
    assert simulated == pytest.approx(real, rel=0.1)
