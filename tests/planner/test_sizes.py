"""Workers of several GPUs. All step times here are made up."""

import json
import re
from pathlib import Path

import pytest

from baton.bench.engine.results import Share
from baton.errors import BatonError
from baton.planner import collectives
from baton.planner.collectives import Collectives, Interconnect
from baton.planner.profile import read_profile
from baton.planner.worker_type import WorkerType

LIMITS = "--ttft 2s --itl 30ms"
SHARE = Share(
    layers=3, hidden_size=512, vocab_size=800, dtype="float16", kv_heads=1, kv_pool_bytes=1
)


@pytest.fixture
def report(run_plan, tmp_path):
    def run(flags, *files):
        run_plan(f"{LIMITS} {flags} --json {tmp_path}/plan.json --step-times", *files)
        return json.loads((tmp_path / "plan.json").read_text())

    return run


def layouts(report, kind):
    keys = ("prefill", "prefill_size", "decode", "decode_size")
    found = [result["layout"] for result in report["results"]]
    return [tuple(each[key] for key in keys) for each in found if each["kind"] == kind]


@pytest.mark.parametrize(
    ("tokens", "exact", "exchanges", "sum_bytes"),
    [
        (1024, True, 1, 3 * 2**20),  # every other rank's whole tensor
        (2048, True, 2, 3 * 2**20),  # a quarter from each, twice
        (1024, False, 1, 1.5 * 2**20),
    ],
)
def test_a_step_has_two_sums_a_layer_the_embeddings_and_the_logits(
    tokens, exact, exchanges, sum_bytes
):
    def seconds(latency, speed):
        return Collectives(Interconnect(latency, speed), 4, SHARE, exact).step_seconds(tokens, 5)

    assert seconds(1, float("inf")) == 6 * exchanges + 2
    assert seconds(0, 1) == 6 * sum_bytes + 1.5 * tokens * 1024 + 3 * 5 * 200 * 2


@pytest.mark.slow
def test_the_model_changes_its_way_of_summing_where_the_engine_does():
    from baton.engines.builtin.ranks.collectives import MAX_GATHERED_BYTES

    assert collectives.MAX_GATHERED_BYTES == MAX_GATHERED_BYTES


@pytest.mark.parametrize(
    ("prefill", "decode", "heads"),
    [(1, 1, 8), (4, 4, 2), (4, 1, 8), (1, 4, 8), (2, 8, 4), (16, 16, 1), (2, 16, 8)],
)
def test_a_pull_takes_as_long_as_its_busiest_link(made_up, prefill, decode, heads):
    worker = WorkerType(read_profile(Path(made_up(decode))), 1, 1)
    assert worker.pulled_bytes_per_token(prefill) == heads * 2**17 / 8


def test_a_lone_request_takes_each_roles_share_its_collectives_and_the_pull(made_up, report):
    flags = "--gpus 6 --requests 1 --input-tokens 1024 --output-tokens 2 --link-speed 1"
    flags += " --collective-latency 100 --collective-speed 1e9"
    results = report(flags, made_up(2), made_up(4))["results"]
    (split,) = (
        each
        for each in results
        if each["layout"]["prefill_size"] == 2 and each["layout"]["decode_size"] == 4
    )
    http, ticket, pull = 3.5, 3, 1024 * 2**17 / 2 / 1e6
    assert split["ttft_ms"]["max"] == pytest.approx(1 + 204.8 / 2 + 13 + http + ticket, rel=0.01)
    assert split["pause_ms"]["max"] == pytest.approx(pull + 1 + 40.15 / 4 + 6.6, rel=0.01)


def test_both_sides_get_every_size_and_the_balancer_only_equal_ones(made_up, report):
    files = made_up(4), made_up(2)
    plan = report("--gpus 8 --requests 4 --unsplit-tokens 256 512", *files)
    assert layouts(plan, "unsplit") == [(0, 2, 4, 2)] * 2 + [(0, 4, 2, 4)] * 2
    unequal = [(2, 2, 1, 4), (1, 4, 2, 2)]
    equal = [(1, 2, 3, 2), (2, 2, 2, 2), (3, 2, 1, 2)]
    assert layouts(plan, "fixed") == [*equal, *unequal, (1, 4, 1, 4)]
    assert [layout[1::2] for layout in layouts(plan, "balancer")] == [(2, 2), (4, 4)]
    assert [(each["size"], each["num_kv_blocks"]) for each in plan["sizes"]] == [
        (2, 4000),
        (4, 8000),
    ]
    assert plan["settings"]["step_times"] == files[0]
    assert plan["settings"]["step_times_files"] == list(files)


def test_unequal_sizes_win_when_only_large_decode_workers_are_quick_enough(
    made_up, run_plan, tmp_path
):
    flags = "--gpus 6 --ttft 3s --itl 16ms --pause 30ms --phase 20 2 2000 100 --unsplit-tokens 2048"
    output = run_plan(f"{flags} --plot {tmp_path}/plan.svg --step-times", made_up(2), made_up(4))
    assert "Recommended, by simulation: 1 prefill of size 2, 1 decode of size 4." in output
    assert "Sizes: 2, 4. Collectives are modelled, at 6 us and 370 GB/s." in output
    assert re.search(r"The best fixed ratio's goodput is (above|[1-9][\d.]+ times) the", output)
    assert output.count("unsplit of size") == 2
    assert "1 prefill of size 2, 1 decode of size 4" in (tmp_path / "plan.svg").read_text()


@pytest.mark.parametrize("traffic", ["34 2000 60", "50 2000 10 --ttft 1s"])
def test_the_coarse_search_finds_the_best_ratio_among_fewer(made_up, report, traffic):
    flags = f"--gpus 24 --unsplit-tokens 512 --max-batch-size 4 --phase 4 {traffic} --itl 60ms"
    files = made_up(1), made_up(16)
    coarse = report(flags, *files)
    whole = report(flags, files[0])

    def goodputs(plan):
        return {
            result["layout"]["prefill"]: result["good_requests_per_second"]
            for result in plan["results"]
            if (layout := result["layout"])["kind"] == "fixed"
            and layout["prefill_size"] == layout["decode_size"] == 1
        }

    assert len(goodputs(whole)) == 23
    assert len(goodputs(coarse)) <= 11
    assert max(goodputs(coarse).values()) == max(goodputs(whole).values())
    assert max(goodputs(coarse).values()) > max(goodputs(whole)[n] for n in (1, 7, 12, 17, 23))


def test_a_size_that_cannot_serve_is_left_out_with_its_reason(made_up, run_plan):
    files = made_up(1, blocks=2), made_up(2), made_up(8)
    output = run_plan(f"{LIMITS} --gpus 4 --requests 2 --step-times", *files)
    assert "Size 1 is left out: it cannot hold the longest request." in output
    assert "Size 8 is left out: it is above --gpus." in output
    assert "1 prefill of size 2, 1 decode of size 2" in output


def test_files_that_do_not_go_together_are_refused(made_up, report):
    other_cache = json.loads(Path(made_up(1)).read_text())["engine"]["layout"] | {"layers": 2}
    for files, message in [
        ((made_up(1), made_up(2, "other")), "one model.*both made-up in .* and other in"),
        ((made_up(1), made_up(2, quantization="fp8")), "one model.*with FP8 weights"),
        ((made_up(1), made_up(2, numerics="fast")), "one model.*fast numerics"),
        ((made_up(1), made_up(2, engine={"layout": other_cache})), "its caches differ"),
        ((made_up(2), made_up(2)), "are both of size 2"),
        ((made_up(8),), "--gpus is 4, and the smallest measured worker .* takes 8"),
    ]:
        with pytest.raises(BatonError, match=message):
            report("--gpus 4", *files)
