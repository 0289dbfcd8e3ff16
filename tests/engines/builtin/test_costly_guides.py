"""A guide that is slow, large or deadly harms only its own request.

A stopped process stands for a mask that takes long. `costly_requests.py` measures the speed.
"""

import asyncio
import os
import re
import socket
import threading
from unittest.mock import Mock

import psutil
import pytest
from msgspec.structs import replace

from baton.contract import ChildProcessClient, Guide, Sampling, assemble
from baton.engines.builtin.guides import guide_process, guide_server
from baton.engines.builtin.guides.guide_process import GuideProcess
from tests.engines.builtin.costly_requests import optional_properties
from tests.support.engines import (
    GREEDY,
    BuiltinKit,
    answer,
    outcome,
    request,
    running,
    until,
    until_idle,
)

pytestmark = pytest.mark.slow

PROMPT = tuple(range(40, 60))
LETTERS = Sampling(seed=1, temperature=5, guide=Guide("regex", "[a-z]{12}"))


def guided(sampling=LETTERS, **options):
    return request(PROMPT, 20, replace(sampling, **options), stop=[2])


def servers(parent=None):
    return [
        child
        for child in psutil.Process(parent).children()
        if child.status() != psutil.STATUS_ZOMBIE and "guide_server" in " ".join(child.cmdline())
    ]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
async def engine(tiny_model):
    spec = BuiltinKit(tiny_model).spec(max_batch_size=4, block_size=4, overlap=True)
    async with running(spec) as client:
        yield client
        await until_idle(client)


@pytest.fixture
def hold(monkeypatch):
    """`await hold(engine, asked, masks)` submits, and stops its process after that many orders."""
    ask = GuideProcess.ask

    async def submit(engine, asked, masks):
        seen, held = [], []

        def stop_and_ask(process, order, on_overdue):
            seen.append(order)
            if len(seen) == masks + 1:
                process._process.suspend()
                held.append(process._process)
            return ask(process, order, on_overdue)

        monkeypatch.setattr(GuideProcess, "ask", stop_and_ask)
        stream = engine.submit(asked)
        await until(lambda: held)
        return stream, held[0]

    return submit


@pytest.mark.parametrize("masks", [0, 1], ids=["compiling", "running"])
async def test_others_finish_while_a_mask_for_more_choices_than_seats_is_held(engine, hold, masks):
    expected = outcome(await answer(engine, guided(n=9)))
    stream, process = await hold(engine, guided(n=9), masks)
    async with asyncio.timeout(20):
        assert (await answer(engine, request(PROMPT, 9))).reason == "length"
        assert outcome(await answer(engine, guided())) == expected[:1]
    process.resume()
    assert outcome(await assemble(stream)) == expected
    assert len(set(expected)) == 9
    for token_ids, _ in expected:
        assert re.fullmatch(b"[a-z]{12}", bytes(token + 30 for token in token_ids[:-1]))


@pytest.mark.parametrize("limit", [{"max_batch_size": 1}, {"num_blocks": 12}], ids=str)
async def test_a_request_whose_mask_is_overdue_gives_up_its_seat_and_blocks(
    tiny_model, hold, limit
):
    async with running(BuiltinKit(tiny_model).spec(block_size=4, **limit)) as engine:
        expected = outcome(await answer(engine, guided()))
        stream, process = await hold(engine, guided(), 3)
        async with asyncio.timeout(20):
            assert (await answer(engine, request(range(100, 136), 9))).reason == "length"
        process.resume()
        assert outcome(await assemble(stream)) == expected


async def test_a_stalled_server_is_replaced(engine, monkeypatch):
    expected = outcome(await answer(engine, guided()))
    (server,) = servers()
    server.suspend()
    for process in server.children():
        process.kill()
    start = GuideProcess.await_start

    def impatient_once(process):
        monkeypatch.setattr(GuideProcess, "await_start", start)
        with monkeypatch.context() as patch:
            patch.setattr(guide_process, "START_SECONDS", 0.5)
            start(process)

    monkeypatch.setattr(GuideProcess, "await_start", impatient_once)
    assert outcome(await answer(engine, guided())) == expected
    assert is_gone(server)


async def test_a_refused_thread_fails_only_its_request(engine, monkeypatch):
    await until(lambda: engine.heartbeats)  # the engine's own threads have all started
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("can't start")))
        assert (await answer(engine, guided())).failure.kind == "overloaded"
    assert (await answer(engine, guided())).reason == "stop"


def test_the_server_goes_on_after_a_refused_fork(monkeypatch):
    fork = Mock(side_effect=BlockingIOError)
    monkeypatch.setattr(guide_server, "os", Mock(fork=fork))
    for module in ("signal", "threading", "gc"):  # it would set up this process as the server
        monkeypatch.setattr(guide_server, module, Mock())
    ours, theirs = socket.socketpair()
    with theirs:
        with ours:
            for _ in range(2):
                socket.send_fds(ours, [b"+"], [0])
        guide_server.main(theirs, None, 0)
    assert fork.call_count == 2


async def test_a_costly_guide_loses_its_priority_and_an_abort_ends_its_work(engine, hold):
    stream, process = await hold(engine, guided(GREEDY, guide=optional_properties(9000)), 0)

    def is_demoted():
        threads = [os.getpriority(os.PRIO_PROCESS, thread.id) for thread in process.threads()]
        return max(threads) == min(process.nice() + 10, 19)

    assert process.nice() == os.nice(0)
    process.resume()
    await until(is_demoted)
    process.suspend()  # so that only a kill can end it
    stream.abort()
    assert (await assemble(stream)).reason == "cancelled"
    await until(lambda: is_gone(process))


async def test_an_answer_outlives_its_process_and_the_server(engine, hold):
    expected = outcome(await answer(engine, guided(n=2)))
    stream, process = await hold(engine, guided(n=2), 5)
    server = process.parent()
    server.kill()
    await until(lambda: is_gone(server))
    process.kill()
    assert outcome(await assemble(stream)) == expected


async def test_a_guide_past_the_time_limit_is_refused(engine, hold, monkeypatch):
    await answer(engine, guided())  # the server has started
    first, held = await hold(engine, guided(), 0)
    monkeypatch.setattr(guide_process, "MAX_GUIDE_SECONDS", 2)  # for the next new process
    second, process = await hold(engine, guided(), 1)
    failure = (await assemble(second)).failure
    assert (failure.kind, "the limit is 2 s" in failure.message) == ("invalid_request", True)
    await until(lambda: is_gone(process))
    held.resume()
    assert (await assemble(first)).reason == "stop"


async def test_a_guide_past_the_memory_limit_is_refused(tiny_model, monkeypatch):
    monkeypatch.setattr(guide_process, "MAX_GUIDE_BYTES", 2**24)
    async with running(BuiltinKit(tiny_model).spec()) as engine:
        large = guided(guide=Guide("regex", "(((a{1000}){1000}){1000})"))
        failure = (await answer(engine, large)).failure
        assert (failure.kind, "limit is 16 MiB" in failure.message) == ("invalid_request", True)
        assert (await answer(engine, guided())).reason == "stop"


async def test_more_guided_requests_than_processes_all_finish(engine):
    before = outcome(await answer(engine, guided()))
    responses = await asyncio.gather(*(answer(engine, guided()) for _ in range(30)))
    assert [outcome(response) for response in responses] == [before] * 30
    (server,) = servers()
    assert len(server.children()) <= 4 + 16


async def test_no_process_outlives_a_killed_engine(tiny_model):
    async with running(BuiltinKit(tiny_model).spec(), ChildProcessClient) as engine:
        await answer(engine, guided())
        (server,) = servers(engine.pid)
        (process,) = server.children()
        process.suspend()
        psutil.Process(engine.pid).kill()
        await until(lambda: is_gone(server) and is_gone(process))
