"""What a gateway does with the connections that it has no room for."""

import contextlib
import http.client
import socket

import psutil
import pytest

from baton.runtime.addresses import free_port
from baton.runtime.descriptors import RESERVED, request_capacity
from tests.support.hosts import Unread
from tests.support.processes import wait_until

LIMIT = 256


@pytest.fixture(scope="module")
def full_gateway(tmp_path_factory):
    port, state = free_port(), tmp_path_factory.mktemp("gateway")
    flags = ("--port", port, "--state-dir", state, f"--frontend-url=http://127.0.0.1:{free_port()}")
    with contextlib.ExitStack() as stack:
        gateway = stack.enter_context(Unread("baton.gateways", *flags, files=f"{LIMIT}:{LIMIT}"))
        gateway.read_on("Listening at", 60)
        for _ in range(LIMIT - RESERVED - request_capacity(LIMIT)):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
            stack.callback(connection.close)
            connection.request("GET", "/live")
            assert connection.getresponse().status == 200
        yield port, psutil.Process(gateway.process.pid)


def test_a_client_that_sends_its_whole_request_first_reads_the_503(full_gateway):
    connection = http.client.HTTPConnection("127.0.0.1", full_gateway[0], timeout=20)
    with contextlib.closing(connection):
        connection.request("POST", "/v1/completions", bytes(2**23))
        assert connection.getresponse().status == 503


def test_refused_clients_that_stay_hold_few_descriptors_and_not_for_long(full_gateway):
    port, process = full_gateway
    before = process.num_fds()
    with contextlib.ExitStack() as stack:
        for _ in range(LIMIT):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port), 20))
            assert client.recv(12) == b"HTTP/1.1 503"
            assert process.num_fds() <= before + RESERVED // 2 + 2
        wait_until(lambda: process.num_fds() <= before, "the refused connections to close")
