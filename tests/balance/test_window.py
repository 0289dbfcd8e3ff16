import pytest

from baton.balance.window import Counters, MetricsWindow, WorkerSnapshot


def prefill(name, count, seconds, busy=0, gaps=0, **more):
    return WorkerSnapshot(name, "prefill", Counters(count, seconds, gaps, gaps, busy), **more)


def test_it_forgets_what_came_before_the_window():
    window = MetricsWindow(2)
    history = [(900, 9000), (910, 9050), (920, 9051), (930, 9052)]
    loads = [window.add(now, [prefill("a", *counts)]) for now, counts in enumerate(history)]
    assert [load["prefill"].latency for load in loads] == pytest.approx([0, 5, 2.55, 0.1])
    assert loads[-1]["prefill"].tokens_per_second == 10


@pytest.mark.parametrize("restarted", [prefill("a", 2, 80, pid=1), prefill("a", 99, 80, pid=2)])
def test_counters_that_begin_anew_are_not_subtracted(restarted):
    window = MetricsWindow(5)
    window.add(0, [prefill("a", 50, 5, pid=1), prefill("b", 0, 0)])
    load = window.add(1, [restarted, prefill("b", 10, 2)])["prefill"]
    assert (load.latency, len(load.workers)) == (0.2, 2)


def test_a_sides_work_includes_that_of_a_worker_which_has_left_it():
    window = MetricsWindow(2)
    window.add(0, [prefill("a", 0, 0), prefill("b", 0, 0)])
    window.add(1, [prefill("a", 1, 1, busy=0.4), prefill("b", 1, 1, busy=0.4)])
    moved = WorkerSnapshot("b", "decode", Counters(1, 1, busy_seconds=0.4))
    assert window.add(2, [prefill("a", 3, 3, busy=1.2), moved])[
        "prefill"
    ].busy_workers == pytest.approx(0.8)


def test_streams_left_on_a_prefill_worker_are_decodes_load():
    window = MetricsWindow(5)
    window.add(0, [prefill("a", 0, 0), prefill("b", 0, 0)])
    loads = window.add(1, [prefill("a", 1, 1, 0.1), prefill("b", 1, 1, 1, gaps=500, active=0.6)])
    assert (loads["prefill"].busy_workers, loads["decode"].kv_usage_on_prefill) == (0.2, 0.6)


def test_a_side_that_finishes_nothing_grows_late():
    window = MetricsWindow(2)
    loads = [window.add(now, [prefill("a", 0, 0, running=1)])["prefill"] for now in range(9)]
    assert (loads[-1].latency, loads[-1].busy_workers) == (8, 1)
    assert window.add(9, [prefill("a", 0, 0)])["prefill"].latency == 0
