"""The variables that keep a process's listeners on its node's address."""

import contextlib
import ipaddress
import socket
from pathlib import Path

import psutil

from baton.errors import BatonError

LISTENERS = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_SYSTEM_HOST")
HOST_VARIABLES = (*LISTENERS, "DYN_EVENT_PLANE_HOST", "BATON_CONTROL_HOST")

_RDMA_DEVICES = Path("/sys/class/infiniband")


def ip_of(address: str) -> str:
    """A host name's IPv4 address, if it has both kinds."""
    try:
        found = socket.getaddrinfo(address, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise BatonError(f"cannot look up the address {address!r}: {error}") from None
    ips = [str(socket_address[0]) for *_, socket_address in found]
    return next((ip for ip in ips if ":" not in ip), ips[0])


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def interface_of(ip: str) -> str | None:
    """The network device of this machine that has the address."""
    if is_loopback(ip):
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        if ip in (address.address.partition("%")[0] for address in addresses):
            return name.partition(":")[0]  # `eth0:1` is a second address of `eth0`
    return None


def is_this_machine(address: str) -> bool:
    with contextlib.suppress(BatonError):  # such as a name that only ssh's configuration knows
        return interface_of(ip_of(address)) is not None
    return False


def node_variables(address: str) -> dict[str, str]:
    ip = ip_of(address)
    if (interface := interface_of(ip)) is None:
        shown = address if address == ip else f"{address} ({ip})"
        raise BatonError(f"this machine has no network device with the address {shown}")
    # UCX uses only the devices listed, and without these a KV cache would go by TCP.
    devices = [interface] if is_loopback(ip) else [interface, *rdma_ports(_RDMA_DEVICES)]
    return dict.fromkeys(HOST_VARIABLES, ip) | {"UCX_NET_DEVICES": ",".join(devices)}


def rdma_ports(devices: Path) -> list[str]:
    """Those that are up, as UCX names them."""
    return [
        f"{state.parents[2].name}:{state.parent.name}"
        for state in sorted(devices.glob("*/ports/*/state"))
        if "ACTIVE" in state.read_text()
    ]
