"""Both clients against engines that misbehave."""

import asyncio
import os
import queue
import signal
import sys
import time
from unittest.mock import Mock

import psutil
import pytest

from baton.contract import (
    Abort,
    ChildProcessClient,
    End,
    EngineInfo,
    EngineSpec,
    InProcessClient,
    Layout,
    LoadSnapshot,
    OutputBatch,
    Release,
    Request,
    Shutdown,
    StartError,
    Ticket,
    Tokens,
    assemble,
)
from tests.support.engines import answer, request, running, until

INFO = EngineInfo(Layout("scripted", "none", "float32", 16), "cpu", 100, 64, 4, 64)
TICKET = Ticket(INFO.layout, 1, 0, ())
HANGS, CRASHES, EXITS, BREAKS_SEND, BLOCKS_SEND, BREAKS_PROGRESS = range(6)

either_client = pytest.mark.parametrize("client_type", [InProcessClient, ChildProcessClient])


class ScriptedEngine:
    """A prompt's first token says what goes wrong. It counts aborts and releases as its load."""

    info = INFO

    def __init__(self, options, emit):
        if "show" in options:
            raise StartError(f"it is {os.environ.get(options['show'])}")
        if "refuse" in options:
            raise StartError(options["refuse"])
        self._emit, self._commands = emit, queue.SimpleQueue()

    def send(self, command):
        if isinstance(command, Request) and command.prompt[0] == BREAKS_SEND:
            raise KeyError("no such slot")
        if isinstance(command, Request) and command.prompt[0] == BLOCKS_SEND:
            time.sleep(2)
        if isinstance(command, Request) and command.prompt[0] == BREAKS_PROGRESS:
            self.progress = lambda: 1 // 0
        self._commands.put(command)

    def progress(self):
        return None

    def run(self):
        while not isinstance(command := self._commands.get(), Shutdown):
            match command:
                case Request():
                    self._emit(OutputBatch((Tokens(command.request_id, 0, (7,)),)))
                    if command.prompt[0] == CRASHES:
                        raise MemoryError("out of memory")
                    if command.prompt[0] == EXITS:
                        sys.exit(3)
                case Abort():  # a ticket that crosses the abort
                    self._emit(OutputBatch((End(command.request_id, 1, "length", ticket=TICKET),)))
                case Release():
                    self._emit(OutputBatch(load=LoadSnapshot(generated_tokens=1)))


def scripted(**options):
    return EngineSpec("tests.contract.test_clients:ScriptedEngine", options)


def was_released(client):
    return client.load.generated_tokens == 1


@either_client
async def test_a_refusal_at_start_is_passed_on(client_type):
    with pytest.raises(StartError, match=r"^no such model$"):
        await client_type.start(scripted(refuse="no such model"))


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "2000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None")],
)
async def test_a_childs_threads_spin_briefly_unless_told_otherwise(monkeypatch, given, spins):
    monkeypatch.delenv("OMP_WAIT_POLICY")
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StartError, match=f"^it is {spins}$"):
        await ChildProcessClient.start(scripted(show="GOMP_SPINCOUNT"))


@either_client
async def test_a_missing_factory_is_a_start_error(client_type):
    with pytest.raises(StartError, match="no_such_module"):
        await client_type.start(EngineSpec("no_such_module:create"))


@either_client
@pytest.mark.parametrize(
    ("fault", "cause"), [(CRASHES, "out of memory"), (EXITS, "SystemExit"), (BREAKS_SEND, "slot")]
)
async def test_an_engines_death_ends_every_request_once(client_type, fault, cause):
    async with running(scripted(), client_type) as client:
        bystander = client.submit(request([HANGS]))
        await anext(bystander)
        culprit = await answer(client, request([fault]))
        (last,) = [frame async for frame in bystander]
        later = await answer(client, request([HANGS]))
        for failure in (culprit.failure, last.failure, later.failure):
            assert failure.kind == "engine_dead"
            assert cause in failure.message
        assert cause in await client.wait_ended()


async def test_a_killed_child_ends_every_request():
    async with running(scripted(), ChildProcessClient) as client:
        stream = client.submit(request([HANGS]))
        await anext(stream)
        os.kill(client.pid, signal.SIGKILL)
        assert (await assemble(stream)).failure.message.endswith("signal SIGKILL")


async def test_a_child_outlasts_a_group_signal_but_not_its_client():
    async with running(scripted(), ChildProcessClient) as client:
        child = psutil.Process(client.pid)
        child.terminate()
        assert (await anext(client.submit(request([HANGS])))).token_ids == (7,)
    assert not child.is_running()


@either_client
async def test_a_ticket_that_crosses_an_abort_is_released(client_type):
    async with running(scripted(), client_type) as client:
        stream = client.submit(request([HANGS]))
        stream.abort()
        response = await assemble(stream)
        assert (response.reason, response.ticket) == ("cancelled", None)
        await until(lambda: was_released(client))


async def test_a_refused_request_releases_its_ticket():
    async with running(scripted()) as client:
        response = await answer(client, request([HANGS], 500, phase="decode", ticket=TICKET))
        assert response.failure.kind == "invalid_request"
        await until(lambda: was_released(client))


async def test_cancelling_the_assembler_aborts_the_request():
    async with running(scripted()) as client:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(answer(client, request([HANGS])), 0.05)
        await until(lambda: was_released(client))


async def test_an_open_id_cannot_be_used_again():
    async with running(scripted()) as client:
        client.submit(asked := request([HANGS]))
        with pytest.raises(ValueError, match="already in use"):
            client.submit(asked)


async def test_a_broken_listener_costs_no_frame():
    async with running(scripted()) as client:
        client.add_listener(lambda batch: 1 / 0)
        assert (await anext(client.submit(request([HANGS])))).token_ids == (7,)


@either_client
async def test_a_heartbeat_that_fails_ends_the_engine(client_type):
    async with running(scripted(), client_type) as client:
        response = await asyncio.wait_for(answer(client, request([BREAKS_PROGRESS])), 20)
        if client_type is InProcessClient:
            await until(lambda: not client._thread.is_alive())
    assert response.failure.kind == "engine_dead" and "ZeroDivision" in response.failure.message


@either_client
async def test_a_client_that_fails_on_a_report_ends_its_requests(client_type):
    async with running(scripted(), client_type) as client:
        client._frame_router.route = Mock(side_effect=KeyError("lost"))
        response = await asyncio.wait_for(answer(client, request([HANGS])), 20)
    assert response.failure.kind == "engine_dead" and "KeyError" in response.failure.message


async def test_a_child_that_a_signal_without_a_name_kills_is_reported():
    async with running(scripted(), ChildProcessClient) as client:
        os.kill(client.pid, signal.SIGRTMIN + 1)
        cause = await asyncio.wait_for(client.wait_ended(), 20)
    assert cause == f"the engine process ended with signal {signal.SIGRTMIN + 1}"


async def test_a_command_that_the_child_is_stuck_in_shows_in_its_heartbeats():
    async with running(scripted(), ChildProcessClient) as client:
        client.submit(request([BLOCKS_SEND]))
        await until(lambda: client.thread_progress == {"commands": 1})
        await until(lambda: client.thread_progress == {})
