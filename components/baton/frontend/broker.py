"""The event broker: workers publish KV events and load, routers subscribe.

Without one, every publisher of Dynamo's would listen on a port of every interface.
"""

from pathlib import Path

import zmq

from baton.contract.background import start_thread
from baton.runtime import locks
from baton.runtime.environment import broker_addresses
from baton.runtime.lifecycle import stop_on_failure


def start_broker(sockets: Path) -> None:
    start_thread("broker", lambda: _relay(sockets), stop_on_failure("the event broker"))


def start_cluster_broker(addresses: tuple[str, str]) -> None:
    ends = _bind(addresses)
    start_thread("broker", lambda: zmq.proxy(*ends), stop_on_failure("the event broker"))


def _relay(sockets: Path) -> None:
    # Binding would take the sockets from another frontend, so this one is its stand-by.
    locks.hold(sockets / "broker.lock", wait=True)
    zmq.proxy(*_bind(broker_addresses(sockets)))


def _bind(addresses: tuple[str, str]) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
    context = zmq.Context()
    inbound, outbound = context.socket(zmq.XSUB), context.socket(zmq.XPUB)
    for socket, address in zip((inbound, outbound), addresses, strict=True):
        socket.ipv6 = "[" in address
        socket.hwm = 100_000  # ZeroMQ's 1,000 would drop events in a burst of evictions
        socket.bind(address)
    return inbound, outbound
