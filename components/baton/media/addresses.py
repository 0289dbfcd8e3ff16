"""The addresses from which an image may be fetched: those of the public internet. Pure."""

import contextlib
import socket
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# Some releases of Python take all or part of these for global.
_NOT_PUBLIC = (
    IPv4Network("192.0.0.0/24"),  # protocol assignments
    IPv4Network("192.88.99.0/24"),  # 6to4 relays
    IPv4Network("168.63.129.16/32"),  # Azure's host agent
    IPv6Network("2001::/23"),  # protocol assignments, Teredo among them
    IPv6Network("2002::/16"),  # 6to4, which tunnels to any IPv4 address
    IPv6Network("3fff::/20"),  # documentation
)


def forbidden_kind(host: str) -> str | None:
    """What kind of address this is, if it is not public. Text that is no address is malformed."""
    address = _parse(host)
    if address is None:
        return "malformed"
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        address = IPv4Address(address.packed[-4:])
    if address.is_loopback or address.is_unspecified:  # 0.0.0.0 connects to loopback
        return "loopback"
    if address.is_link_local:
        return "link-local"
    if address.is_multicast:
        return "multicast"
    is_public = (
        address.is_global
        and (address.version == 4 or address in _GLOBAL_UNICAST)
        and not any(address in network for network in _NOT_PUBLIC)
    )
    return None if is_public else "private"


def _parse(host: str) -> IPv4Address | IPv6Address | None:
    with contextlib.suppress(ValueError):
        return ip_address(host.removeprefix("[").removesuffix("]"))
    # The C library also reads `127.1`, `0x7f000001` and `0177.0.0.1`, and stops at a space.
    if host.isascii() and host.replace(".", "").isalnum():
        with contextlib.suppress(OSError):
            return IPv4Address(socket.inet_aton(host.removesuffix(".")))
    return None
