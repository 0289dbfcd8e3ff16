import asyncio
import threading

import pytest

from baton.worker.watchdog import POLL_SECONDS, Vitals, Watchdog, watch_engine
from tests.support.engines import BuiltinKit, running


def verdict(signs_at, freeze_seconds=5, step_seconds=60):
    """When the watchdog speaks within five minutes, and its first words."""
    watchdog = Watchdog(freeze_seconds, step_seconds)
    for poll in range(int(300 / POLL_SECONDS)):
        if problem := watchdog.poll(Vitals(*signs_at(poll))):
            return poll * POLL_SECONDS, " ".join(problem.split()[:4])
    return None


@pytest.mark.parametrize(
    ("signs_at", "expected"),
    [
        (lambda n: (n, 0, None), None),
        (lambda n: (n, n, n), None),
        (lambda n: (n, 0, n // 200), None),
        (lambda n: (n // 200, n, n // 200), None),
        (lambda n: (n // 16, 0, None), None),
        (lambda n: (0, 0, None), (5, "it has been frozen")),
        (lambda n: (0, 0, 7), (5, "it has been frozen")),
        (lambda n: (n, 0, 7), (60, "a step has not")),
        (lambda n: (0, n, None), (60, "a step has not")),
    ],
    ids=[
        "idle",
        "busy",
        "steps-of-50-s",
        "those-keeping-the-interpreter",
        "pauses-of-4-s",
        "frozen-idle",
        "frozen-in-a-step",
        "endless-step",
        "endless-call-keeping-the-interpreter",
    ],
)
def test_verdicts(signs_at, expected):
    assert verdict(signs_at) == expected


def test_zero_is_no_limit():
    assert verdict(lambda n: (0, 0, 7), freeze_seconds=0) == (60, "a step has not")
    assert verdict(lambda n: (0, 0, 7), freeze_seconds=0, step_seconds=0) is None


@pytest.mark.parametrize(
    ("threads_at", "expected"),
    [
        (lambda n: {"transfer": n // 200}, None),
        (lambda n: {"tower": 7} if n % 200 else {}, None),
        (lambda n: {"images": n, "transfer": 7}, (60, "its transfer thread has")),
    ],
    ids=["slow", "idle-now-and-then", "one-of-two-stalls"],
)
def test_each_thread_is_watched_by_itself_while_steps_go_on(threads_at, expected):
    assert verdict(lambda n: (n, n, n, threads_at(n))) == expected


async def test_a_stalled_transfer_thread_ends_an_idle_engine(tiny_model):
    async with running(BuiltinKit(tiny_model).spec("decode")) as client:
        watching = asyncio.create_task(watch_engine(client, Watchdog(0, 1)))
        wake = threading.Event()
        client._engine._transport.agent._tasks.put(wake.wait)
        try:
            await asyncio.wait_for(watching, 20)
        finally:
            wake.set()
        assert "its transfer thread has stood still for 1 s" in await client.wait_ended()
