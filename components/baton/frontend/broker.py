"""The event broker of one host: workers publish KV events and load, routers subscribe.

Without one, every publisher of Dynamo's would listen on a port of every interface.
"""

import threading
from pathlib import Path

import zmq

from baton.runtime import locks
from baton.runtime.environment import broker_addresses


def start_broker(sockets: Path) -> None:
    threading.Thread(target=_relay, args=(sockets,), name="broker", daemon=True).start()


def _relay(sockets: Path) -> None:
    # Binding would take the sockets from another frontend, so this one is its stand-by.
    locks.hold(sockets / "broker.lock", wait=True)
    context = zmq.Context()
    inbound, outbound = context.socket(zmq.XSUB), context.socket(zmq.XPUB)
    for socket, address in zip((inbound, outbound), broker_addresses(sockets), strict=True):
        socket.hwm = 100_000  # ZeroMQ's 1,000 would drop events in a burst of evictions
        socket.bind(address)
    zmq.proxy(inbound, outbound)
