"""What a node does when the others are dead, deaf or not told, over real control ports."""

import asyncio
import contextlib
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

from baton.errors import BatonError
from baton.graph.control import client
from baton.graph.control.nodes import LOCK, NodeStatus, write_known_nodes
from baton.graph.control.process_table import DOWN_SIGNAL
from baton.graph.plan.launch_plan import make_plan
from baton.graph.spec.loader import parse_graph
from baton.graph.supervisor import reconciler
from baton.graph.supervisor.shutdown import drain
from baton.runtime import locks
from baton.runtime.addresses import free_port
from baton.runtime.control import control_token
from baton.runtime.control_server import ControlServer, Health
from baton.runtime.lifecycle import in_thread
from baton.runtime.members import Member
from baton.runtime.state import StateDir
from tests.support.scripted_frontend import ScriptedFrontend

WORKER = Member("d-0", "decode", 7, "ready", group="d")


@contextlib.asynccontextmanager
async def supervisor_port(state_dir, name, missed_stops=0):
    """A supervisor's port. It stays open after it has been told to stop."""
    server = SimpleNamespace(stops=0)

    async def status(_):
        is_stopping = server.stops > missed_stops
        return msgspec.to_builtins(msgspec.structs.replace(server.status, is_stopping=is_stopping))

    async def stop(_):
        server.stops += 1
        if server.stops <= missed_stops:
            raise OSError("no descriptor is left")
        return {}

    calls = {"status": status, "stop": stop}
    port = ControlServer(control_token(state_dir), lambda: Health("ready", 0), calls)
    server.status = NodeStatus(name, await port.start("127.0.0.1", 0), [WORKER])
    try:
        yield server
    finally:
        await port.close()


def silent(name):
    return NodeStatus(name, f"http://127.0.0.1:{free_port()}", [WORKER])


@pytest.fixture
def state_dir(tmp_path):
    """This process stands for the supervisor of the node `here`, and ignores `baton down`."""
    locks.hold(StateDir(tmp_path).graph / LOCK)
    previous = signal.signal(DOWN_SIGNAL, signal.SIG_IGN)
    yield StateDir(tmp_path)
    signal.signal(DOWN_SIGNAL, previous)


def record(state_dir, *nodes):
    write_known_nodes(state_dir, "here", None, list(nodes))


async def down(state_dir):
    await asyncio.wait_for(in_thread(client.bring_down, state_dir), 15)


async def test_down_stops_the_others_and_gives_up_on_a_silent_supervisor(state_dir, monkeypatch):
    monkeypatch.setattr(client, "SILENT_SECONDS", 1)
    async with supervisor_port(state_dir, "there") as there:
        record(state_dir, silent("here"), there.status)
        with pytest.raises(BatonError, match="has not answered for 1 s"):
            await down(state_dir)
    assert there.stops == 1


async def test_down_names_a_node_that_answers_but_does_not_stop(state_dir, monkeypatch):
    monkeypatch.setattr(client, "SILENT_SECONDS", 1)
    async with (
        supervisor_port(state_dir, "here") as here,
        supervisor_port(state_dir, "deaf", 10**6) as deaf,
    ):
        record(state_dir, here.status, deaf.status)
        with pytest.raises(BatonError, match="not begun to stop in 1 s: deaf;"):
            await down(state_dir)


async def test_a_stop_that_is_missed_is_sent_again(state_dir):
    async with supervisor_port(state_dir, "there", missed_stops=1) as there:
        await drain(SimpleNamespace(services={}), state_dir, [there.status], all_nodes=True)
    assert there.stops == 2


@pytest.mark.parametrize("is_alive", [True, False])
async def test_a_frontend_is_blamed_only_for_the_workers_of_live_nodes(
    state_dir, monkeypatch, is_alive
):
    monkeypatch.setattr(reconciler, "_ROUTES_SECONDS", 0)
    service = Mock(role="frontend", state="ready")
    service.launch.name = "frontend"
    with ScriptedFrontend() as frontend:
        frontend.models = []
        workers = "{d: {role: decode, args: {engine: builtin}}}"
        text = f"model: m\nworkers: {workers}\nfrontend: {{port: {frontend.port}}}"
        plan = make_plan(parse_graph(text, Path("g.yaml"), {}), None, {})
        manager = SimpleNamespace(plan=plan, services={"frontend": service})
        async with supervisor_port(state_dir, "there") as there, asyncio.timeout(30):
            record(state_dir, there.status if is_alive else silent("there"))
            keeping = asyncio.ensure_future(reconciler.monitor_routes(manager, state_dir, Mock()))
            while service.set_listed.call_count < 10:
                await asyncio.sleep(0.01)
            keeping.cancel()
    assert service.abort.called == is_alive
    service.set_listed.assert_called_with(not is_alive)
