"""Loopback addresses that another machine would have to reach."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from baton.errors import BatonError
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.validation import validate_graph
from tests.support.plans import graph_of, plan_of

HOSTS = {"here": "10.0.0.1", "alias": "127.0.1.1", "localhost": "127.0.0.1", "far": "10.0.0.9"}
ETCD = "discovery: {etcd: 'http://127.0.0.1:2379'}"
NATS = "DYN_EVENT_PLANE: nats, NATS_SERVER: 'nats://me:s3cret@localhost:4222'"


@pytest.fixture(autouse=True)
def this_machine(monkeypatch):
    """It has 10.0.0.1 and 10.0.0.2, and asks no name server."""
    look_up = socket.getaddrinfo

    def from_hosts(host, port, **options):
        return look_up(HOSTS.get(host, host), port, flags=socket.AI_NUMERICHOST, **options)

    devices = {f"eth{n}": [SimpleNamespace(address=f"10.0.0.{n}")] for n in (1, 2)}
    monkeypatch.setattr(socket, "getaddrinfo", from_hosts)
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: devices)


def graph(top="", a="10.0.0.1", b="10.0.0.9", env="", node="b"):
    return (
        f"nodes: {{a: {{address: '{a}'}}, b: {{address: '{b}'}}}}\n"
        f"workers: {{d: {{role: decode, node: {node}, env: {{{env}}}}}}}\n{top}"
    )


def check(text, environ=None):
    return validate_graph(graph_of(text, environ), Hardware(1, ()), environ or {})


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (graph(ETCD), ":3: etcd: the nodes a and b could not share the etcd at 127.0.0.1"),
        (graph(ETCD, "here", "far"), ":3: etcd: the nodes a and b"),
        (graph(ETCD, "only-ssh-knows", "this-too"), ":3: etcd: the nodes a and b"),
        (graph("discovery: {etcd: ['far:1', 'LocalHost:1']}"), "the etcd at localhost"),
        (graph("discovery: {etcd: '0.0.0.0:1'}"), "the etcd at 0.0.0.0"),
        (graph("discovery: {nats: 'nats://[::1]:1'}"), ":3: nats: .* the NATS at ::1"),
        (graph(a="127.0.0.1", b="far"), ":1: address: b could not reach a at 127.0.0.1"),
        (graph(f"env: {{{NATS}}}"), ":3: NATS_SERVER: .* the NATS at localhost, "),
        (
            graph("env: {DYN_ZMQ_BROKER_URL: 'xsub=tcp://127.0.0.1:1 , xpub=tcp://127.0.0.1:2'}"),
            ":3: DYN_ZMQ_BROKER_URL: .* the event broker at 127.0.0.1",
        ),
        (graph(env="DYN_TCP_RPC_HOST: 127.0.0.1"), ":2: DYN_TCP_RPC_HOST: a could not reach b"),
        (graph(env="DYN_SYSTEM_HOST: 127.0.0.1"), ":2: DYN_SYSTEM_HOST: a could not reach b"),
        (
            graph("frontend: {env: {DYN_TCP_RESPONSE_STREAM_HOST: 127.0.0.1}}"),
            ":3: DYN_TCP_RESPONSE_STREAM_HOST: b could not reach a",
        ),
    ],
)
def test_the_check_and_the_launcher_refuse_what_a_node_could_not_reach(text, error):
    with pytest.raises(BatonError, match=error) as caught:
        check(text)
    assert "s3cret" not in str(caught.value)
    with pytest.raises(BatonError, match=error):
        plan_of(text, gpus=None)


def test_an_exported_etcd_is_refused_for_the_graph_but_not_for_a_node_started_by_hand():
    environ = {"ETCD_ENDPOINTS": "localhost:2379"}
    with pytest.raises(BatonError, match=r"etcd at localhost.*ETCD_ENDPOINTS is exported"):
        check(graph(), environ)
    assert plan_of(graph(), environ, node="a").local_launches


@pytest.mark.parametrize(
    "text",
    [
        graph(ETCD, "127.0.0.1", "127.0.0.2"),
        graph(ETCD, "localhost", "alias"),
        graph(ETCD, "here", "10.0.0.2"),
        graph(ETCD, "far", "far"),
        graph("discovery: {etcd: 'far:2379', nats: {}}"),
        graph("env: {NATS_SERVER: 'nats://localhost:4222'}"),  # no process uses NATS
        graph("discovery: {etcd: 'far:2379'}", env="ETCD_ENDPOINTS: 'localhost:2379'"),
        graph(env="DYN_TCP_RPC_HOST: 127.0.0.1", node="a"),
        graph(env="DYN_TCP_RPC_HOST: 0.0.0.0"),
    ],
)
def test_loopback_stays_valid_within_one_machine(text):
    assert check(text).workers
