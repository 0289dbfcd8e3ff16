"""What a supervisor does about starts that hang, shortages and blind frontends, with no model."""

import asyncio
import os
import socket
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, call

import pytest

from baton.errors import BatonError
from baton.graph.control import nodes
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import make_plan
from baton.graph.spec.loader import parse_graph
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.reconciler import RouteMonitor
from baton.graph.supervisor.service import Service
from baton.graph.supervisor.service_manager import ServiceManager
from baton.runtime.members import Membership, live_members
from baton.runtime.state import StateDir
from tests.support.disks import filled, skip_unless_can_mount, small_disk

HANGS_ONCE = """
import os, pathlib, signal
from baton.runtime.members import Membership
from baton.runtime.state import StateDir
state = pathlib.Path(os.environ["STATE"])
if (state / "hung").exists():
    Membership(StateDir(state), "decode").update(state="ready")
signal.pause()
"""


def plan_of(keys=""):
    text = f"model: m\nworkers: {{d: {{role: decode, args: {{engine: builtin}}}}}}\n{keys}"
    return make_plan(parse_graph(text, Path("g.yaml"), {}), None, {})


def launch_of(folder, code, **fields):
    (folder / "program.py").write_text(code)
    env = {"PYTHONPATH": str(folder), "STATE": str(folder)}
    return Launch("it", "decode", "program", (), env, "on-failure", 0, **fields)


@pytest.mark.parametrize(
    ("keys", "seconds"), [("", 3600), ("start-seconds: '2.5'", 2.5), ("start-seconds: 0", 0)]
)
def test_every_process_gets_the_graphs_time_to_start(keys, seconds):
    assert {launch.start_seconds for launch in plan_of(keys).launches} == {seconds}


async def test_a_restart_that_hangs_fails_in_time_and_the_next_one_works(tmp_path):
    launch = launch_of(tmp_path, HANGS_ONCE, start_seconds=0.5)
    plan = replace(plan_of(), launches=(launch,))
    manager = ServiceManager(
        plan, os.environ, StateDir(tmp_path), Console(["it"]), lambda: asyncio.sleep(0)
    )
    manager.start()
    async with asyncio.timeout(30):
        with pytest.raises(BatonError, match=r"it was not ready after 0.5 s .*start-seconds"):
            await manager.restart("it")
        failed = manager.services["it"]
        assert (failed.state, failed.member.pid) == ("failed", None)
        (tmp_path / "hung").touch()
        failed.launch = replace(launch, start_seconds=30)
        await manager.restart("it")
        await manager.services["it"].kill()


async def test_an_error_in_supervision_is_a_failure_with_its_cause(tmp_path):
    async def broken():
        raise KeyError("bug")

    launch = launch_of(tmp_path, "")
    service = Service(launch, os.environ, StateDir(tmp_path), Console([]), lambda: None, broken)
    with pytest.raises(BatonError, match="supervision of it failed: KeyError"):
        await asyncio.wait_for(service.until_ready(), 30)
    assert service.state == "failed"


async def test_a_first_start_without_room_fails_in_time_and_a_restart_waits(tmp_path):
    launch = launch_of(tmp_path, "", start_seconds=0.25)
    skip_unless_can_mount()
    (disk := tmp_path / "disk").mkdir()
    with small_disk(disk, 8):
        with filled(disk):
            shared = (launch, os.environ, StateDir(disk), Console([]), lambda: None)
            first, again = Service(*shared), Service(*shared)
            again.may_restart = True
            with pytest.raises(BatonError, match=r"not started after 0.25 s.*No space left"):
                await asyncio.wait_for(first.until_ready(), 30)
            assert again.lacks_resources
        assert await asyncio.wait_for(again.ended(), 30) == "it exited with status 0"


async def test_a_record_stays_true_on_a_full_disk_and_returns_when_deleted(tmp_path):
    skip_unless_can_mount()
    (disk := tmp_path / "disk").mkdir()
    with small_disk(disk, 8):
        membership = Membership(state_dir := StateDir(disk), "aggregated")
        with filled(disk):
            membership.update(role="decode")
            assert [member.role for member in live_members(state_dir)] == ["decode"]
        for path in state_dir.members.iterdir():
            path.unlink()
        membership.beat()
        assert [member.pid for member in live_members(state_dir)] == [os.getpid()]


def test_only_a_frontend_that_stays_blind_is_restarted_and_only_once():
    frontend, console = Mock(), Mock()
    monitor = RouteMonitor(frontend, console)
    for _ in range(40):
        monitor.record({"m": "it routes to 1 of 2"}, lists_nothing=False)
    assert (console.error.call_count, frontend.abort.call_count) == (1, 0)
    frontend.set_listed.assert_called_with(True)
    for _ in range(40):
        monitor.record({"m": "it lists no model"}, lists_nothing=True)
    assert frontend.abort.call_count == 1
    frontend.set_listed.assert_called_with(False)
    monitor.record({}, lists_nothing=False)
    frontend.set_listed.assert_called_with(True)


def test_each_model_that_a_frontend_loses_is_reported_once_and_the_others_go_on():
    frontend, console = Mock(), Mock()
    frontend.launch.name = "frontend"
    monitor = RouteMonitor(frontend, console)
    for problems in ({"a": "no a"}, {"a": "no a", "b": "no b"}, {"b": "no b"}, {}):
        for _ in range(20):
            monitor.record(problems, lists_nothing=False)
    assert console.method_calls == [
        call.error("frontend does not route to every ready worker: no a"),
        call.error("frontend does not route to every ready worker: no b"),
        call.log("frontend routes to every ready worker again"),
    ]
    frontend.abort.assert_not_called()


async def test_a_long_call_ends_when_its_supervisor_is_silent(tmp_path, monkeypatch):
    monkeypatch.setattr(nodes, "SILENT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        node = nodes.NodeStatus("a", f"http://127.0.0.1:{frozen.getsockname()[1]}")
        with pytest.raises(BatonError, match="the node a has not answered"):
            await asyncio.wait_for(
                nodes.call_node_while_alive(StateDir(tmp_path), node, "replace", {}), 30
            )
