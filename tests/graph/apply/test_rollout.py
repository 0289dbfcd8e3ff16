"""Whole applies on one node, whose processes are stand-ins."""

import pytest

from baton.errors import BatonError
from baton.graph.apply import node, peers, rollout
from baton.graph.apply.messages import ApplyRequest, Revision
from baton.graph.control import operations
from baton.graph.control.apply_calls import apply_calls
from baton.graph.control.nodes import NodeStatus
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.launch_plan import make_plan, rescale
from baton.graph.spec.loader import parse_graph
from baton.graph.supervisor import service_manager
from baton.graph.supervisor.console import Console
from baton.runtime.members import Member
from baton.runtime.state import StateDir

BROKEN = "max-batch-size: 13"


class StandIn:
    """A `Service` that is ready at once, or fails at once if it has the flag `BROKEN`."""

    def __init__(self, launch, *_):
        self.launch, self.role, self.relaunches = launch, launch.role, 0
        self.member = Member(launch.name, launch.role, None, "ready")
        self.state = "failed" if "--max-batch-size=13" in launch.argv else "ready"

    async def until_ready(self):
        if self.state != "ready":
            raise BatonError(f"{self.launch.name} failed")

    async def stop(self, _=0):
        self.state = "stopped"

    async def relaunch(self, launch, _):
        self.launch, self.relaunches = launch, self.relaunches + 1


class Node:
    def __init__(self, folder, text, gpus):
        self.path, state_dir, console = folder / "g.yaml", StateDir(folder / "state"), Console([])
        plan = make_plan(parse_graph(text, self.path, {}), Hardware(8, tuple(gpus)), {})
        self.manager = service_manager.ServiceManager(plan, {}, state_dir, console, None)
        self.manager.start()
        self.part = node.NodeApply(self.manager, state_dir, console)
        self.operations = operations.Operations(self.manager, state_dir, console)
        self.calls = apply_calls(self.operations, self.part)

    def statuses(self, _):
        return [NodeStatus("", "", has_started=True, applied=self.part.applied)]

    async def call(self, _state_dir, _node, name, body):
        return await self.calls[name](body)

    async def apply(self, text):
        answer = await self.operations.apply(ApplyRequest("id", Revision(text, str(self.path))))
        return "\n".join([*answer["lines"], answer.get("failure", "")])


@pytest.fixture
def start(tmp_path, monkeypatch):
    async def at_once(*_):
        pass

    def start(text, gpus=""):
        started = Node(tmp_path, text, gpus)
        monkeypatch.setattr(operations, "current_nodes", started.statuses)
        monkeypatch.setattr(peers, "call_node_while_alive", started.call)
        return started

    (tmp_path / "model").mkdir()
    monkeypatch.setattr(service_manager, "Service", StandIn)
    monkeypatch.setattr(rollout, "until_routable", at_once)
    for name in ("check_compatible", "check_models", "download_models"):
        monkeypatch.setattr(node, name, lambda *_, **__: None)
    return start


def graph(args="", more=""):
    group = f"{{role: decode, replicas: 3, args: {{engine: builtin, {args}}}}}"
    return f"model: model\nworkers:\n  d: {group}\n{more}"


@pytest.mark.parametrize("state", ["ready", "restarting", "failed"])
async def test_a_group_can_be_scaled_after_turns_were_undone(start, state):
    running = start(graph(), gpus="012")
    running.manager.services["d-0"].state = state
    output = await running.apply(graph(BROKEN))
    assert "Draining d-0\n" in output
    assert "serves as it did before" in output
    assert sorted(running.manager.services) == ["d-0", "d-1", "d-2", "frontend"]
    resized = rescale(rescale(running.manager.plan, "d", 2), "d", 3)
    assert resized.worker_names("d") == ["d-0", "d-1", "d-2"]


async def test_a_stop_that_never_arrived_is_not_undone_by_a_second_process(start):
    running = start(graph(), gpus="012")
    before = dict(running.manager.services)

    async def lost(_):
        raise BatonError("no answer")

    running.calls["apply-stop"] = lost
    assert "Starting d-0 again" in await running.apply(graph("max-batch-size: 7"))
    assert running.manager.services == before
    assert running.manager.plan.worker_names("d") == ["d-0", "d-1", "d-2"]


async def test_a_graph_that_stops_meanwhile_is_not_said_to_serve(start, monkeypatch):
    running = start(graph())

    async def stopped(*_):
        running.manager.is_stopping = True
        raise BatonError("no frontend is ready")

    monkeypatch.setattr(rollout, "until_routable", stopped)
    output = await running.apply(graph("max-batch-size: 7"))
    assert output.endswith("\nthe graph was stopped during the apply")


async def test_weights_that_change_in_the_download_get_a_namespace(start, tmp_path, monkeypatch):
    running, weights = start(graph()), tmp_path / "model" / "model.safetensors"
    monkeypatch.setattr(node, "download_models", lambda _: weights.exists() or weights.touch())
    assert "The graph matches the file" in await running.apply(graph("max-batch-size: 7"))
    assert running.manager.plan.suffixes["model"]


async def test_a_frontend_restarts_for_the_content_of_a_file(start, tmp_path):
    (authority := tmp_path / "ca.pem").write_text("old")
    text = graph(more="frontend: {nats-tls-ca-cert-path: ca.pem}")
    running = start(text)
    authority.write_text("new")
    assert "restart frontend: a change in the content of" in await running.apply(text)
    assert running.manager.services["frontend"].relaunches == 1
    assert "already matches" in await running.apply(text)


@pytest.mark.parametrize("name", ["balancer", "frontend-1"])
async def test_a_balancer_or_frontend_that_has_failed_starts_again(start, name):
    prefill = "  p: {role: prefill, args: {engine: builtin}}\n"
    text = graph(more=f"{prefill}balance: {{ttft: 2s, itl: 1s}}\nfrontend: {{replicas: 2}}")
    running = start(text)
    running.manager.services[name].state = "starting"
    assert "already matches" in await running.apply(text)
    running.manager.services[name].state = "failed"
    assert f"restart {name}: it is not running" in await running.apply(text)
    assert running.manager.services[name].state == "ready"


async def test_a_scale_or_restart_warns_of_overwritten_weights_until_an_apply(start, tmp_path):
    running = start(graph())
    manager = running.manager
    (tmp_path / "model" / "model.safetensors").touch()
    assert await manager.resize({"d": 2}, 1, None) is None
    for change in manager.resize({"d": 3}, 2, None), manager.restart("d-0"):
        assert "may mix old and new weights" in await change
    assert "a change in the model's files" in await running.apply(graph())
    assert await manager.restart("d-0.1") is None
