"""What each node is given by the launcher, and what it can start with that."""

import re

import pytest

from baton.graph.plan.hardware import Hardware
from baton.graph.plan.launch_plan import make_plan, rescale
from baton.graph.ssh.connection import command_for
from baton.graph.ssh.messages import StartRequest
from baton.graph.ssh.node_start import node_start
from baton.settings import engine_choice
from tests.support.plans import DECODE, by_name, plan_of

GRAPH = """
    secrets: [SHARED, DOOR]
    env: {STORE_KEY: "${BATON_USUAL_KEY}"}
    nodes:
      head: {address: 10.0.0.1}
      a: {address: 10.0.0.2, env: {STORE_KEY: "${BATON_A_KEY}", HF_TOKEN: s3cret-a-hub}}
      b: {address: 10.0.0.3, env: {PROXY: "${B_PROXY}", ETCD_AUTH_PASSWORD: ${ETCD_AUTH_PASSWORD}}}
    frontend: {node: head, env: {TRACE_TOKEN: s3cret-frontend}}
    gateway: {api-key: "${DOOR}"}
    workers:
      p: {role: prefill, node: a, env: {HEADER: "${DYN_NAMESPACE} ${HF_P_TOKEN}"}}
      d: {role: decode, nodes: [a, b], replicas: 1, env: {D_TOKEN: "${D_TOKEN:-s3cret-d}"}}
      spare: {role: decode, node: b, replicas: 0, env: {HF_TOKEN: "${HF_SPARE}"}}
"""
EXPORTED = {
    "SHARED": "s3cret-shared",
    "DOOR": "s3cret-door",
    "BATON_API_KEY": "s3cret-unused",
    "BATON_USUAL_KEY": "s3cret-usual",
    "BATON_A_KEY": "s3cret-a",
    "B_PROXY": "http://me:s3cret-b@proxy",
    "ETCD_AUTH_PASSWORD": "s3cret-etcd",
    "HF_TOKEN": "s3cret-hub",
    "HF_P_TOKEN": "s3cret-p",
    "HF_SPARE": "s3cret-spare",
    "DYN_NAMESPACE": "ours",
}


def start_of(node, text=GRAPH, environ=EXPORTED):
    plan = plan_of(text, environ, gpus=None)
    return node_start(plan.context, plan.graph.nodes[node], {}, 15)


def plan_on(node, *graph, gpus=""):
    request = StartRequest.decode(start_of(node, *graph).request.encode())
    graph = request.graph(request.variables)
    return make_plan(graph, Hardware(8, tuple(gpus)), request.variables, node=node)


def secrets_in(*things):
    return set(re.findall(r"s3cret-([a-z-]+)", repr(things)))


@pytest.mark.parametrize(
    ("node", "own"),
    [
        ("head", {"usual", "frontend", "door"}),
        ("a", {"a", "a-hub", "p", "d"}),
        ("b", {"usual", "b", "d", "spare"}),
    ],
)
def test_a_node_is_given_its_own_secrets_and_no_others(node, own):
    start = start_of(node)
    given = secrets_in(start.request.encode(), start.environ, command_for(start.node, 15))
    assert given == own | {"shared", "etcd", "hub"}
    assert start.request.variables["DYN_NAMESPACE"] == "ours"


def test_each_node_can_start_and_scale_its_processes_with_what_it_is_given():
    head = by_name(plan_on("head"))
    assert head["gateway"].env["BATON_API_KEY"] == "s3cret-door"
    assert secrets_in(head["frontend"].env) == {"shared", "usual", "frontend"}
    assert by_name(plan_on("a"))["p-0"].env["HEADER"] == "ours s3cret-p"
    plans = {node: rescale(rescale(plan_on(node), "d", 2), "spare", 1) for node in ("a", "b")}
    scaled = by_name(plans["b"])
    assert secrets_in(scaled["d-1"].env) == {"shared", "usual", "b", "etcd", "d"}
    assert scaled["spare-0"].env["HF_TOKEN"] == "s3cret-spare"


def test_the_exported_key_goes_only_to_a_gateways_node():
    text = "nodes: {a: {address: 10.0.0.1}, b: {address: 10.0.0.2}}\ngateway:\n" + DECODE
    starts = [start_of(node, text, {"BATON_API_KEY": "s3cret-door"}) for node in "ab"]
    assert [secrets_in(start.request, start.environ) for start in starts] == [{"door"}, set()]


def test_a_worker_that_spans_nodes_hands_each_only_its_own_secrets(monkeypatch):
    found = engine_choice.Installation(version="1", gpus=1)
    monkeypatch.setattr(engine_choice, "probe", lambda _: found)
    text = """
        nodes:
          a: {address: 10.0.0.1, gpus: 1, env: {HF_TOKEN: s3cret-a}}
          b: {address: 10.0.0.2, gpus: 1, env: {NCCL_KEY: s3cret-b}}
        gateway: {api-key: s3cret-door}
        workers:
          d: {role: decode, nodes: [a, b], nodes-per-worker: 2, gpus: 2, env: {KEY: s3cret-d}}
    """
    launch = by_name(plan_on("a", text, {}, gpus="0"))["d-0"]
    assert secrets_in(launch.wrapper_env["BATON_RANK_SETUP_1"]) == {"b", "d"}
    assert secrets_in(launch.command) == set()
    assert secrets_in(start_of("b", text, {}).request) == {"b"}
