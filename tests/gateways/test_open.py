"""What an open gateway, which stands in for a frontend's own port, lets through."""

import contextlib
import gzip
import http.client
import socket

import pytest

from baton.errors import BatonError
from baton.gateways.settings import GatewaySettings
from baton.runtime.addresses import free_port
from baton.runtime.descriptors import request_capacity
from baton.settings.schema.flags import parse
from tests.support.gateways import GatewayClient
from tests.support.hosts import Unread
from tests.support.processes import wait_until
from tests.support.scripted_frontend import ScriptedFrontend

FILES = 256
PINNED = b'{"nvext": {"decode_worker_id": 5, "annotations": ["any"]}, not: strict}'


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    port, state = free_port(), tmp_path_factory.mktemp("open")
    with ScriptedFrontend() as frontend:
        flags = ("--open", "--port", port, "--state-dir", state, f"--frontend-url={frontend.url}")
        with Unread("baton.gateways", *flags, files=f"{FILES}:{FILES}") as process:
            process.read_on("Listening at", 60)
            yield frontend, GatewayClient(port, key=None)


@pytest.fixture
def frontend(pair):
    pair[0].seen = []
    return pair[0]


@pytest.fixture
def gateway(pair, frontend):
    return pair[1]


def test_no_header_and_no_field_is_removed(gateway, frontend):
    names = ("authorization", "x-api-key", "x-dynamo-request-id", "x-dp-rank", "host")
    headers = dict.fromkeys(names, "1") | {"content-encoding": "utf-8"}
    assert gateway.post("/v1/x", PINNED, headers).status == 200
    (seen,) = frontend.seen
    assert seen.body == PINNED and headers.items() <= seen.headers.items()


@pytest.mark.parametrize("target", ["/", "/health", "/live", "/metrics", "/v2/x", "/a/../b%2f%0A"])
def test_every_other_path_is_the_frontends(gateway, frontend, target):
    reply = gateway.get(f"{target}?status=418")
    assert (reply.status, reply.body) == (418, b"answered")
    assert [seen.target for seen in frontend.seen] == [f"{target}?status=418"]


def test_a_compressed_body_arrives_plain(gateway, frontend):
    assert gateway.post("/v1/x", gzip.compress(PINNED), {"Content-Encoding": "gzip"}).status == 200
    (seen,) = frontend.seen
    assert seen.body == PINNED and "content-encoding" not in seen.headers


def test_an_offer_of_http2_is_declined_and_loses_no_body(gateway, frontend):
    """Java's own client sends these with every request."""
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAIAAAAA",
    }
    assert gateway.post("/v1/x", PINNED, offer).status == 200
    assert [seen.body for seen in frontend.seen] == [PINNED]


def test_a_long_header_is_taken(gateway):
    assert gateway.get("/v2/health/live", {"Cookie": "x" * 50_000}).status == 200


def test_a_full_gateway_refuses_requests_but_not_probes(gateway, frontend):
    most = request_capacity(FILES)
    with contextlib.ExitStack() as stack:
        for _ in range(most):
            stack.enter_context(gateway.sent("GET", "/v1/held"))
        wait_until(lambda: frontend.holding == most, "every stream")
        reply = gateway.post("/v1/x", {})
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert [gateway.get(path).status for path in ("/live", "/health", "/metrics")] == [200] * 3
    wait_until(lambda: frontend.holding == 0, "the streams to end with their clients")


def test_with_few_files_an_idle_connection_is_closed(gateway):
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=30)
    with contextlib.closing(connection):
        connection.request("GET", "/live")
        assert connection.getresponse().read() == b"answered"
        assert connection.sock.recv(1, socket.MSG_PEEK) == b""


def test_a_key_is_not_ignored_in_silence():
    with pytest.raises(BatonError, match="--open asks for no key"):
        parse(GatewaySettings, ["--open"], {"BATON_API_KEY": "k"})
