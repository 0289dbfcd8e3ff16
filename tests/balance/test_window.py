import pytest

from baton.balance.window import Counters, Window, WorkerSnapshot


def prefill(name, count, seconds, busy=0, gaps=0, **more):
    return WorkerSnapshot(name, "prefill", Counters(count, seconds, gaps, gaps, busy), **more)


def test_it_forgets_what_came_before_the_window():
    window = Window(2)
    history = [(900, 9000), (910, 9050), (920, 9051), (930, 9052)]
    sides = [window.add(now, [prefill("a", *each)]) for now, each in enumerate(history)]
    assert [each["prefill"].latency for each in sides] == pytest.approx([0, 5, 2.55, 0.1])
    assert sides[-1]["prefill"].served == 10


@pytest.mark.parametrize("restarted", [prefill("a", 2, 80, pid=1), prefill("a", 99, 80, pid=2)])
def test_counters_that_begin_anew_are_not_subtracted(restarted):
    window = Window(5)
    window.add(0, [prefill("a", 50, 5, pid=1), prefill("b", 0, 0)])
    side = window.add(1, [restarted, prefill("b", 10, 2)])["prefill"]
    assert (side.latency, len(side.workers)) == (0.2, 2)


def test_a_sides_work_includes_that_of_a_worker_which_has_left_it():
    window = Window(2)
    window.add(0, [prefill("a", 0, 0), prefill("b", 0, 0)])
    window.add(1, [prefill("a", 1, 1, busy=0.4), prefill("b", 1, 1, busy=0.4)])
    moved = WorkerSnapshot("b", "decode", Counters(1, 1, busy_seconds=0.4))
    assert window.add(2, [prefill("a", 3, 3, busy=1.2), moved])["prefill"].work == pytest.approx(
        0.8
    )


def test_streams_left_on_a_prefill_worker_are_decodes_load():
    window = Window(5)
    window.add(0, [prefill("a", 0, 0), prefill("b", 0, 0)])
    sides = window.add(1, [prefill("a", 1, 1, 0.1), prefill("b", 1, 1, 1, gaps=500, active=0.6)])
    assert (sides["prefill"].work, sides["decode"].left_behind) == (0.2, 0.6)


def test_a_side_that_finishes_nothing_grows_late():
    window = Window(2)
    sides = [window.add(now, [prefill("a", 0, 0, running=1)])["prefill"] for now in range(9)]
    assert (sides[-1].latency, sides[-1].work) == (8, 1)
    assert window.add(9, [prefill("a", 0, 0)])["prefill"].latency == 0
