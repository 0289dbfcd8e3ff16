"""The map of winners. All step times here are made up."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from baton.balance.settings import Rules
from baton.bench.report.summary import LatencyLimits
from baton.bench.workloads.synthetic import Fixed, LengthRange
from baton.bench.workloads.workload import Workload
from baton.planner.map.capacity import RATE_STEP, SteadyTraffic, capacities, highest_rung
from baton.planner.map.cell import Cell, Side
from baton.planner.map.command import main
from baton.planner.profile import find_profile, read_profile
from baton.planner.scenario import ClusterLayout, Scenario
from baton.planner.worker_type import WorkerType

BASE = "--gpus 4 --ttft 5s --itl 1s --output-tokens 4 --unsplit-tokens 2048 --jobs 1"
BASE += " --min-requests 500"


@pytest.mark.parametrize("last", [-1, 0, 1, 37, 400])
def test_the_search_ends_on_the_last_rung_that_holds(last):
    assert highest_rung(lambda rung: rung <= last, -1, 401) == last


def test_each_limit_gets_its_best_layout_and_no_simulation_is_repeated():
    most = {"slow": 1, "quick": 3, "slower": 0.5}
    sustained = Mock(side_effect=lambda layout, rate, _: [False, *[rate <= most[layout]] * 2])
    limits = ["hopeless", "loose", "looser"]
    none, found, same = capacities(
        Mock(sustained=sustained, ceiling=lambda *_: 9), list(most), limits
    )
    assert found.layout == "quick"
    assert 3 / RATE_STEP < found.requests_per_second <= 3
    assert same == found
    assert none == (0, None)
    tried = [call.args[:2] for call in sustained.call_args_list]
    assert len(tried) == len(set(tried))
    assert [layout for layout, rate in tried if rate > 3].count("slower") == 1


def test_a_layout_that_missed_a_looser_limit_is_not_tried_for_it_at_a_higher_rate():
    most = {"good": (1, 2), "overloaded": (0.5, 0.5)}
    sustained = Mock(side_effect=lambda layout, rate, _: [rate <= top for top in most[layout]])
    strict, loose = capacities(
        Mock(sustained=sustained, ceiling=lambda *_: 9), list(most), ["strict", "loose"]
    )
    assert strict.layout == loose.layout == "good"
    rates = [call.args[1] for call in sustained.call_args_list if call.args[0] == "overloaded"]
    assert max(rates) < loose.requests_per_second


def test_a_layout_whose_ceiling_is_below_the_best_rate_is_never_run():
    most = {"slow": 1, "quick": 3}
    sustained = Mock(side_effect=lambda layout, rate, _: [rate <= most[layout]])
    traffic = Mock(sustained=sustained, ceiling=lambda layout, _: 2 * most[layout])
    assert capacities(traffic, list(most), ["limits"])[0].layout == "quick"
    assert {call.args[0] for call in sustained.call_args_list} == {"quick"}


@pytest.mark.slow
@pytest.mark.parametrize(("prompt", "itl"), [(300, 8), (3000, 8), (3000, 100)])
@pytest.mark.parametrize(
    "layout",
    [
        ClusterLayout("unsplit", 0, 1, 256),
        ClusterLayout("unsplit", 0, 1, 8192),
        ClusterLayout("fixed", 1, 1, 8192),
    ],
)
def test_a_layout_fails_at_its_ceiling_and_holds_at_a_third_of_it(layout, prompt, itl):
    scenario = Scenario(
        types={1: WorkerType(read_profile(find_profile("h200-llama-3.1-8b")), 9000, 256)},
        workload=Workload(()),
        limits=LatencyLimits(),
        rules=Rules(ttft=1, itl=1),
        link_bytes_per_second=50e9,
        prefix_caching=False,
    )
    dataset = Fixed(input_tokens=LengthRange(prompt, prompt), output_tokens=LengthRange(64, 64))
    traffic, limits = SteadyTraffic(scenario, dataset, 10, 0, 500), LatencyLimits(3000, itl)
    rate = traffic.ceiling(layout, limits)
    assert traffic.sustained(layout, rate, [limits]) == [False]
    assert traffic.sustained(layout, rate / 3, [limits]) == [True]


def test_a_growing_backlog_is_not_sustained_however_loose_the_limits(made_up):
    scenario = Scenario(
        types={1: WorkerType(read_profile(Path(made_up(1))), 2000, 2)},
        workload=Workload(()),
        limits=LatencyLimits(),
        rules=Rules(ttft=1, itl=1),
        link_bytes_per_second=1e12,
        prefix_caching=False,
    )
    dataset = Fixed(input_tokens=LengthRange(8, 8), output_tokens=LengthRange(25, 25))
    traffic = SteadyTraffic(scenario, dataset, 60, 0, 500)
    # Two streams at a time, for 24 steps of 41 ms each, are two requests a second.
    (found,) = capacities(traffic, [ClusterLayout("fixed", 1, 1, 512)], [LatencyLimits(1e9, 1e9)])
    assert found.requests_per_second == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(
    ("split", "unsplit", "verdict"),
    [
        (3, 2, "split 1.50x"),
        (1, 2, "unsplit 2.00x"),
        (1.09, 1, "tie"),
        (1, 0, "split only"),
        (0, 0, "neither"),
    ],
)
def test_a_cell_names_the_winner_and_its_margin(split, unsplit, verdict):
    assert Cell("m", 1, LatencyLimits(), Side(split, None), Side(unsplit, None)).verdict == verdict


@pytest.mark.slow
def test_it_draws_a_panel_for_each_model(made_up, tmp_path, capsys):
    files = [made_up(2, "one"), made_up(2, "two"), made_up(4, "one")]
    flags = f"{BASE} --jobs 2 --input-tokens 2000 --pause 50ms 5s --json {tmp_path}/map.json"
    assert main([*flags.split(), "--plot", f"{tmp_path}/map.svg", "--step-times", *files]) == 0
    report = json.loads((tmp_path / "map.json").read_text())
    assert (report["format"], report["simulated"]) == ("baton-plan-map", True)
    assert [cell["model"][:3] for cell in report["cells"]] == ["one", "one", "two", "two"]
    strict, loose = (
        [cell[side]["requests_per_gpu_second"] for side in ("split", "unsplit")]
        for cell in report["cells"][2:]
    )
    assert strict[0] > strict[1]
    # A prompt takes 0.4 s of a GPU, and half of the split GPUs compute none.
    assert 1 < loose[0] < 1.25 < loose[1] < 2.5
    picture, output = (tmp_path / "map.svg").read_text(), capsys.readouterr().out
    for verdict in (f" split {strict[0] / strict[1]:.2f}x", f"unsplit {loose[1] / loose[0]:.2f}x"):
        assert verdict in picture
        assert verdict in output
    for label in ("Simulated: one in", "Simulated: two in", "longest pause, ms", "are modelled"):
        assert label in picture


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input-tokens 8 --ttft 1s 2s --pause 1s 2s", "only one limit may"),
        ("--input-tokens 8 999999", "KV cache hold 64,000"),
        ("--input-tokens 8 --plot map.gif", "must end in one of"),
    ],
)
def test_bad_flags_are_refused_before_any_simulation(made_up, capsys, flags, message):
    assert main([*f"{BASE} {flags} --step-times".split(), made_up(1)]) == 1
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out
