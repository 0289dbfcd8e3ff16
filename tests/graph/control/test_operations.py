"""The rules of live operations, and the order of a stop, with no real process."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from baton.errors import BatonError
from baton.graph.control.nodes import NodeStatus
from baton.graph.control.operations import restart_targets
from baton.graph.control.scale_checks import check_removable, needs_stand_in
from baton.graph.plan.launch_plan import make_plan
from baton.graph.spec.loader import parse_graph
from baton.graph.supervisor import shutdown
from baton.runtime.members import Member
from tests.support.plans import graph_of

GRAPH = """
model: m
workers:
  p: {role: prefill, args: {engine: ENGINE}}
  d: {role: decode, replicas: 2, args: {engine: ENGINE}}
  other: {role: aggregated, args: {served-model-name: other, endpoint: "dyn://a.b.c"}}
"""


def plan_of(engine="builtin"):
    return make_plan(parse_graph(GRAPH.replace("ENGINE", engine), Path("g.yaml"), {}), None, {})


def members(changes=None):
    roles = {"p-0": "prefill", "d-0": "decode", "d-1": "decode", "other-0": "aggregated"}
    rows = {name: (role, "ready") for name, role in roles.items()} | (changes or {})
    return [Member(name, role, 1, state) for name, (role, state) in rows.items()]


@pytest.mark.parametrize("rest", [("prefill", "ready"), ("decode", "failed")])
def test_only_a_ready_worker_of_the_same_model_counts_as_left_to_decode(rest):
    check_removable(plan_of(), members(), ["d-1"])
    with pytest.raises(BatonError, match="left to decode"):
        check_removable(plan_of(), members({"d-0": rest}), ["d-1"])


def test_only_the_built_in_engine_may_lose_its_last_prefill_worker():
    check_removable(plan_of(), members(), ["p-0"])
    with pytest.raises(BatonError, match="left to prefill"):
        check_removable(plan_of("trtllm"), members(), ["p-0"])


def test_a_large_worker_on_another_node_is_not_taken_for_a_built_in_one():
    def plan(args):
        text = "nodes: {a: {gpus: 8}}\nworkers:\n  p: {role: prefill}\n"
        return make_plan(graph_of(f"{text}  d: {{role: decode, gpus: 2, args: {args}}}"), None, {})

    check_removable(plan("{engine: builtin}"), members(), ["p-0"])
    with pytest.raises(BatonError, match="left to prefill"):
        check_removable(plan("{}"), members(), ["p-0"])


def test_a_stand_in_is_for_the_only_serving_worker_of_a_role():
    def needing(rows):
        return [each.name for each in rows if needs_stand_in(plan_of(), rows, each)]

    assert needing(members()) == ["p-0", "other-0"]
    assert needing(members({"d-0": ("prefill", "ready")})) == ["d-1", "other-0"]
    assert needing(members({"p-0": ("prefill", "failed")})) == ["other-0"]


def test_a_restart_names_a_group_a_worker_or_frontends():
    text = "frontend: {replicas: 2}\nworkers:\n  d: {role: decode, replicas: 2}\n"
    assert restart_targets(make_plan(graph_of(text), None, {})) == {
        "d": ["d-0", "d-1"],
        "frontend": ["frontend-0", "frontend-1"],
        **{name: [name] for name in ("d-0", "d-1", "frontend-0", "frontend-1")},
    }


@pytest.mark.parametrize("is_stopping", [True, False])
async def test_a_node_waits_for_earlier_roles_on_nodes_that_stop_too(monkeypatch, is_stopping):
    events, looks = [], iter(range(2))

    def fetch_statuses(_, nodes):
        pid = None if next(looks, None) is None else 7
        events.append("prefill runs" if pid else "prefill is gone")
        member = Member("p-0", "prefill", pid, "draining", group="p")
        return [NodeStatus("a", "", [member], is_stopping=is_stopping)]

    def service(role):
        async def stop():
            events.append(role)

        return SimpleNamespace(role=role, stop=stop)

    monkeypatch.setattr(shutdown, "fetch_statuses", fetch_statuses)
    services = {role: service(role) for role in ("etcd", "frontend", "decode")}
    await shutdown.drain(SimpleNamespace(services=services), None, [], all_nodes=False)
    order = [each for each in dict.fromkeys(events) if each != "prefill runs"]
    assert [each for each in order if each in services] == ["decode", "frontend", "etcd"]
    assert order[0] == ("prefill is gone" if is_stopping else "decode")
