"""A step is launched as late as the running one allows."""

import threading

import pytest

from baton.contract import Request, Shutdown, StepLoad, Stopping
from baton.engines.builtin.launch_timer import LaunchTimer
from tests.support.processes import wait_until
from tests.support.simulation import Node, World

STREAMS = StepLoad(decode_requests=10, decode_kv_tokens=1000)
STEADY = [(STREAMS, 0.01)] * 8


def timer_after(*steps, launch_seconds=0.002):
    timer = LaunchTimer()
    for load, seconds in steps:
        timer.record_launch(launch_seconds)
        timer.record_step(load, seconds)
    return timer


@pytest.mark.parametrize(
    ("running", "delay"),
    [
        (STREAMS, 0.0065),
        (StepLoad(1, 500, 0, 20, 9000), 0.0065),
        (StepLoad(decode_requests=5, decode_kv_tokens=1000), 0.002),
        (StepLoad(decode_requests=10, decode_kv_tokens=500), 0.002),
        (StepLoad(1, 500), 0),
    ],
)
def test_the_delay_ends_before_the_running_step_can(running, delay):
    assert timer_after(*STEADY).delay(running) == pytest.approx(delay)


def test_a_slow_step_or_one_with_a_prompt_does_not_lengthen_it():
    timer = timer_after(*STEADY, (STREAMS, 0.5), *[(StepLoad(1, 500, 0, 10, 1000), 1)] * 9)
    assert timer.delay(STREAMS) == pytest.approx(0.0065)


def test_there_is_none_before_enough_steps_or_on_a_slow_host():
    assert timer_after(*STEADY[1:]).delay(STREAMS) == 0
    assert timer_after(*STEADY, launch_seconds=0.02).delay(STREAMS) == 0


def test_it_shrinks_when_steps_get_faster_although_it_hides_their_end():
    timer = timer_after(*[(STREAMS, 0.05)] * 8)
    for _ in range(15):
        timer.record_step(STREAMS, max(0.01, timer.delay(STREAMS) + 0.002))
    assert timer.delay(STREAMS) == pytest.approx(0.0065)


def test_a_request_that_arrives_during_a_step_joins_the_next(monkeypatch):
    monkeypatch.setattr(LaunchTimer, "delay", lambda *_: 600)
    node = Node(World(0), "only", 64, 8, 16, overlap=True)
    node.transport.close = lambda: None
    node.engine.send(Request("stream", (1, 2), stopping=Stopping(50)))
    loop = threading.Thread(target=node.engine.run)
    loop.start()
    try:
        wait_until(lambda: any(batch.frames for batch in node.batches), "the first token")
        node.engine.send(Request("late", (3, 4), stopping=Stopping(1)))
        wait_until(lambda: len(node.steps) > 2, "the third step")
    finally:
        node.engine.send(Shutdown())
        loop.join()
    assert [len(step.sequences) for step in node.steps] == [1, 1, 2]
