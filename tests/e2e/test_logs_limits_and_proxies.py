"""Serving on a host with few descriptors, a proxy, and nobody to read the log."""

import collections
import contextlib
import http.client
import json
import socket
import time

import psutil
import pytest
import yaml

from baton.graph.control.process_table import processes
from baton.runtime.addresses import free_port
from baton.runtime.fetch import fetch
from baton.runtime.state import StateDir
from tests.support.graphs import READY, unsplit
from tests.support.hosts import Unread, burst, refusing_proxy
from tests.support.processes import run_module, wait_until
from tests.support.toy_worker import MODEL, STALLING, lists_model, toy_workers

REQUEST = {"model": MODEL, "prompt": [5, 6, 7], "max_tokens": 1}


@pytest.fixture(scope="module")
def toy_state(tmp_path_factory, tiny_model):
    state = tmp_path_factory.mktemp("toy")
    with toy_workers(state, tiny_model, ("prefill", "decode"), seconds=0.1):
        yield state


@contextlib.contextmanager
def serving(module, state, *flags, **options):
    port = free_port()
    with Unread(module, "--state-dir", state, "--port", port, *flags, **options) as server:
        server.port, server.url = port, f"http://127.0.0.1:{port}"
        wait_until(lambda: lists_model(server.url), "the toy model", 60)
        yield server


def post(port, body):
    headers = {"Content-Type": "application/json"}
    return fetch(f"http://127.0.0.1:{port}/v1/completions", 20, json.dumps(body), headers)[0]


def test_a_low_soft_limit_on_files_refuses_nobody(toy_state):
    with serving("baton.frontend", toy_state, files="256:") as frontend:
        assert burst(frontend.port, 400, REQUEST) == {200: 400}


def test_past_a_low_hard_limit_requests_get_a_503(toy_state):
    with serving("baton.frontend", toy_state, files="512:512") as frontend:
        behind = f"--frontend-url={frontend.url}"
        with serving("baton.gateways", toy_state, behind, files="512:512") as gateway:
            statuses = burst(gateway.port, 750, REQUEST)
            assert statuses.keys() == {200, 503} and statuses[200] >= 128
            wait_until(lambda: lists_model(gateway.url), "room for a connection")
            assert post(gateway.port, REQUEST) == 200
        assert burst(frontend.port, 750, REQUEST).keys() == {200, 503}
        assert post(frontend.port, REQUEST) == 200
        frontend.read_on("raise `ulimit -Hn`")


@contextlib.contextmanager
def pool(port, count):
    """Connections that have each carried a request, and are kept alive."""
    # Dynamo connects to a worker at its first request, which fails without a descriptor.
    wait_until(lambda: post(port, REQUEST) == 200, "a first answer")
    with contextlib.ExitStack() as stack:
        connections = []
        for _ in range(count):
            connections.append(http.client.HTTPConnection("127.0.0.1", port, timeout=20))
            stack.callback(connections[-1].close)
            connections[-1].connect()
            send(connections[-1], REQUEST | {"model": "other"})
            reply = connections[-1].getresponse()
            assert reply.status == 404, reply.read()
            reply.read()
        yield connections


def send(connection, body):
    """In one piece, so that a refusal cannot come between the headers and the body."""
    data = json.dumps(body).encode()
    connection.putrequest("POST", "/v1/completions")
    connection.putheader("Content-Type", "application/json")
    connection.putheader("Content-Length", len(data))
    connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
    connection.endheaders(data)
    connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)


def test_a_second_burst_on_the_same_connections_is_served_or_refused(toy_state):
    with (
        serving("baton.frontend", toy_state, files="512:512") as frontend,
        pool(frontend.port, 290) as connections,
    ):
        # Answers that end could come and go between two of the frontend's looks at its files.
        for connection in connections:
            send(connection, REQUEST | {"max_tokens": STALLING, "stream": True})
        statuses = collections.Counter(each.getresponse().status for each in connections)
        assert statuses.keys() == {200, 503}


def test_idle_connections_make_room_for_new_clients_and_a_stalled_stream_stays(toy_state):
    env = {"DYN_HTTP_SSE_KEEP_ALIVE_INTERVAL_MS": 500}
    with (
        serving("baton.frontend", toy_state, files="512:512", env=env) as frontend,
        pool(frontend.port, 1) as (streaming,),
    ):
        began = time.monotonic()
        send(streaming, REQUEST | {"max_tokens": STALLING, "stream": True})
        stream = streaming.getresponse()
        assert stream.readline().startswith(b"data: ")
        with pool(frontend.port, 290):
            time.sleep(3)  # the silence after which a connection counts as idle
            assert burst(frontend.port, 100, REQUEST) == {200: 100}
            frontend.read_on("raise `ulimit -Hn`")
        # More comments than there has been time for so far, so the last ones are new.
        for _ in range(int((time.monotonic() - began) / 0.5) + 2):
            assert (stream.readline(), stream.readline()) == (b"\n", b":\n")


def test_a_frontend_started_by_hand_does_not_wait_for_its_log(toy_state):
    with serving("baton.frontend", toy_state, "--log-requests") as frontend:
        assert [burst(frontend.port, 100, REQUEST, 20) for _ in range(3)] == [{200: 100}] * 3
        frontend.process.terminate()
        assert frontend.process.wait(30) == 0


def test_a_graph_behind_a_proxy_serves_and_supervises_with_its_output_unread(tmp_path, tiny_model):
    path, port, state = tmp_path / "graph.yaml", free_port(), StateDir(tmp_path / "state")
    path.write_text(yaml.safe_dump({"model": str(tiny_model), "workers": unsplit()}))
    request = REQUEST | {"model": str(tiny_model)}

    def frontend():
        return next(member for member in processes(state) if member.role == "frontend")

    with refusing_proxy() as (variables, targets):
        env = variables | {"HOME": tmp_path}  # Dynamo keeps the tokenizers that it has seen there
        flags = ("--port", port, "--state-dir", state.path, "--log-requests")
        with Unread("baton", "up", path, *flags, env=env) as graph:
            graph.read_on(READY, 120)
            for _ in range(150):
                assert post(port, request | {"max_tokens": 10**6}) == 400
                assert post(port, request) == 200
            first = frontend().pid
            psutil.Process(first).kill()
            wait_until(lambda: frontend().pid not in (first, None), "another frontend")
            unread = graph.read_on("Restarting").partition("Restarting")[0]
            assert len(unread) > 2 * 2**16  # more than the two pipes on its way hold
    assert targets == []


def test_a_download_goes_through_the_proxy(tmp_path):
    path, hub = tmp_path / "graph.yaml", f"http://127.0.0.1:{free_port()}"
    path.write_text(yaml.safe_dump({"model": "some/model", "workers": unsplit()}))
    with refusing_proxy() as (variables, targets):
        env = variables | {"HF_ENDPOINT": hub, "HF_HOME": tmp_path, "HF_HUB_OFFLINE": "0"}
        flags = ("--port", free_port(), "--state-dir", tmp_path / "state")
        assert run_module("baton", "up", path, *flags, env=env).returncode == 1
    assert targets and all(target.startswith(hub) for target in targets)
