import asyncio
import gc

import pytest

from baton.contract.background import Tasks, start_thread


def test_a_threads_owner_gets_whatever_ends_it():
    errors = []
    start_thread("fine", lambda: None, errors.append).join()
    start_thread("exits", lambda: exit(3), errors.append).join()
    assert [type(error) for error in errors] == [SystemExit]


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
