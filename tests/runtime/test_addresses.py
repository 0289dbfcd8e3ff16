import socket
from pathlib import Path

import pytest

from baton.runtime import addresses


def test_a_free_port_is_none_that_the_kernel_hands_out():
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    assert not any(first <= addresses.free_port() <= last for _ in range(50))


def test_a_reserved_port_is_refused_to_others_but_not_to_its_server():
    with addresses.reserved_port() as port:
        for _ in ("start", "restart"):
            with socket.socket() as other, pytest.raises(OSError, match="in use"):
                other.bind(("127.0.0.1", port))
            with socket.create_server(("127.0.0.1", port)):
                socket.create_connection(("127.0.0.1", port)).close()


def test_a_port_in_use_is_passed_over(monkeypatch):
    taken, other = addresses.free_port(), addresses.free_port()
    monkeypatch.setattr(addresses, "_UNASSIGNED_PORTS", [taken, other])
    with socket.create_server(("127.0.0.1", taken)):
        assert {addresses.free_port() for _ in range(20)} == {other}
