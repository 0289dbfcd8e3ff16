import asyncio
import gc
import subprocess
import sys
import threading

import pytest

from baton.contract.background import DaemonPool, Tasks, start_thread


def test_a_threads_owner_gets_whatever_ends_it():
    errors = []
    start_thread("fine", lambda: None, errors.append).join()
    start_thread("exits", lambda: exit(3), errors.append).join()
    assert [type(error) for error in errors] == [SystemExit]


def test_a_pool_shows_a_call_that_hangs_and_cancels_those_behind_it():
    pool, begun, may_end = DaemonPool("slow"), threading.Event(), threading.Event()
    assert isinstance(pool.submit(exit, 3).exception(20), SystemExit)
    hanging = pool.submit(lambda: begun.set() or may_end.wait())
    behind = pool.submit(print)
    assert begun.wait(20) and pool.thread_progress() == {"slow": 1}
    pool.close()
    may_end.set()
    pool.close(wait_seconds=20)
    assert hanging.result() and behind.cancelled() and pool.thread_progress() == {}


def test_a_call_that_hangs_does_not_hold_up_the_exit():
    program = "import time, baton.contract.background as b; b.DaemonPool('').submit(time.sleep, 99)"
    assert subprocess.run([sys.executable, "-c", program], timeout=50).returncode == 0


async def fail(message):
    raise ValueError(message)


async def test_the_owner_gets_the_first_failure_and_the_log_the_rest(caplog):
    tasks = Tasks()
    survivor = tasks.spawn(asyncio.Event().wait())
    tasks.spawn(asyncio.sleep(60)).cancel()
    tasks.spawn(fail("first"))
    tasks.spawn(fail("second"))
    gc.collect()
    with pytest.raises(ValueError, match="first"):
        await tasks.failed()
    assert "second" in caplog.text and not survivor.done()
    tasks.cancel()
    await asyncio.wait([survivor])
    assert survivor.cancelled()


async def test_a_callback_gets_every_failure():
    errors = []
    tasks = Tasks(errors.append)
    await asyncio.wait([tasks.spawn(fail(name)) for name in "ab"])
    assert list(map(str, errors)) == ["a", "b"]
