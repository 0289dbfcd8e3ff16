"""Finds addresses that lead to one machine only, although another must reach them.

A host name is looked up only to spare a graph that would otherwise be refused.
"""

import contextlib
import functools
import ipaddress
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from urllib.parse import urlsplit

from baton.errors import BatonError
from baton.graph.plan.context import PlanContext
from baton.graph.plan.launch import Launch
from baton.graph.spec.graph import Graph
from baton.graph.spec.problems import Problems
from baton.runtime.binding import ip_of, is_loopback, is_this_machine

Ip = ipaddress.IPv4Address | ipaddress.IPv6Address
# Gives two of the named nodes that are different machines, if there are such.
Apart = Callable[[Iterable[str | None]], tuple[str, str] | None]

_SERVERS = {"ETCD_ENDPOINTS": "etcd", "NATS_SERVER": "NATS", "DYN_ZMQ_BROKER_URL": "event broker"}


def check_addresses(context: PlanContext, launches: Sequence[Launch], problems: Problems) -> None:
    graph = context.graph
    if context.hardware is None and context.dry_run:  # a scheduler gives the nodes their addresses
        return
    _check_nodes(graph, context.node is None, problems)
    # A node that is started by hand has variables of its own, so it cannot speak for the others.
    if context.node is None and graph.nodes:
        apart = functools.partial(_apart, graph, functools.cache(is_this_machine))
        _check_discovery(context, apart, problems)
        _check_server_variables(context, launches, apart, problems)
        _check_listeners(graph, launches, apart, problems)


def _check_nodes(graph: Graph, with_names: bool, problems: Problems) -> None:
    """A node's supervisor judges the host names as it starts, by what they stand for there."""
    ips = {name: _literal(node.address) for name, node in graph.nodes.items()}
    remote = next((name for name, ip in ips.items() if ip and not _is_local(ip)), None)
    if with_names and remote is None and any(ip and ip.is_loopback for ip in ips.values()):
        named = (node for node in graph.nodes.values() if ips[node.name] is None)
        remote = next((node.name for node in named if not _names_loopback(node.address)), None)
    for name, ip in ips.items():
        if ip and (ip.is_unspecified or (ip.is_loopback and remote)):
            problems.append(
                f"{graph.place('nodes', name, 'address')}: address: {remote or 'a peer'} could not "
                f"reach {name} at {ip}; give the address that {name} has on the nodes' network"
            )


def _check_discovery(context: PlanContext, apart: Apart, problems: Problems) -> None:
    graph = context.graph
    servers = ("etcd", "etcd", graph.discovery.etcd), ("nats", "NATS", graph.discovery.nats)
    for key, title, server in servers:
        if server is None or server.started:
            continue
        host = next(_local_hosts(" ".join(server.urls)), None)
        if host and (nodes := apart(graph.nodes)):
            is_exported = key == "etcd" and host in context.environ.get("ETCD_ENDPOINTS", "")
            problems.append(
                f"{graph.place('discovery', key)}: {key}: {_unshared(nodes, title, host)}, or let "
                f"Baton start one{' (ETCD_ENDPOINTS is exported)' if is_exported else ''}"
            )


def _check_server_variables(
    context: PlanContext, launches: Sequence[Launch], apart: Apart, problems: Problems
) -> None:
    """Loopback is right for the processes of the one machine that has the server."""
    graph = context.graph
    for variable, title in _SERVERS.items():
        is_replaced = variable == "ETCD_ENDPOINTS" or graph.discovery.nats
        exported = "" if is_replaced else context.environ.get(variable, "")
        users = [
            (launch, host)
            for launch in launches
            for host in _local_hosts(launch.env.get(variable, exported))
        ]
        nodes = _is_used(variable, launches) and apart(launch.node for launch, _ in users)
        if nodes:
            launch, host = users[0]
            place = _place(graph, launch, variable)
            problems.append(f"{place}: {variable}: {_unshared(nodes, title, host)}")


def _is_used(variable: str, launches: Sequence[Launch]) -> bool:
    workers = [launch.worker.settings for launch in launches if launch.worker]
    if variable == "NATS_SERVER":
        return any("nats" in (each.event_plane, each.request_plane) for each in workers)
    return variable == "ETCD_ENDPOINTS" or any(each.event_plane == "zmq" for each in workers)


def _check_listeners(
    graph: Graph, launches: Sequence[Launch], apart: Apart, problems: Problems
) -> None:
    """Frontends call workers with requests and for tokenizers, and workers call back to answer."""
    workers = [launch for launch in launches if launch.worker]
    frontends = [launch for launch in launches if launch.role == "frontend"]
    over_tcp = [w for w in workers if w.worker and w.worker.settings.request_plane == "tcp"]
    for variable, listeners, callers in (
        ("DYN_TCP_RPC_HOST", over_tcp, frontends),
        ("DYN_SYSTEM_HOST", workers, frontends),
        ("DYN_TCP_RESPONSE_STREAM_HOST", frontends, workers),
    ):
        for launch in listeners:
            ip = _literal(launch.env.get(variable, "").strip())
            if not (ip and ip.is_loopback):
                continue
            if nodes := apart([launch.node, *(caller.node for caller in callers)]):
                problems.append(
                    f"{_place(graph, launch, variable)}: {variable}: {nodes[1]} could not reach "
                    f"{nodes[0]} at {ip}; remove the variable, and the node's address is used"
                )


def _apart(
    graph: Graph, is_here: Callable[[str], bool], names: Iterable[str | None]
) -> tuple[str, str] | None:
    nodes = [graph.nodes[name] for name in names if name]
    for other in nodes[1:]:
        addresses = {nodes[0].address, other.address}
        if len(addresses) > 1 and not all(map(is_here, sorted(addresses))):
            return nodes[0].name, other.name
    return None


def _unshared(nodes: tuple[str, str], title: str, host: str) -> str:
    return (
        f"the nodes {nodes[0]} and {nodes[1]} could not share the {title} at {host}, which is "
        "each machine's own; give its address on the nodes' network"
    )


def _place(graph: Graph, launch: Launch, variable: str) -> str:
    """Of the `env` that gives a process the variable."""
    if launch.worker and variable in graph.group(launch.group).env:
        return graph.place("workers", launch.group, "env", variable)
    if launch.role == "frontend" and variable in graph.frontend_env:
        return graph.place("frontend", "env", variable)
    if launch.node and variable in graph.nodes[launch.node].env:
        return graph.place("nodes", launch.node, "env", variable)
    return graph.place("env", variable)


def _local_hosts(urls: str) -> Iterator[str]:
    """Hosts alone, since a URL may hold a password. A broker's begin with `xsub=` or `xpub=`."""
    for url in re.split(r"[,;\s]+", urls):
        with contextlib.suppress(ValueError):
            host = urlsplit("//" + url.rpartition("://")[2]).hostname or ""
            if (ip := _literal(host)) and _is_local(ip):
                yield host


def _literal(host: str) -> Ip | None:
    if host.lower().removesuffix(".") == "localhost":
        return ipaddress.IPv4Address("127.0.0.1")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return (ip.ipv4_mapped or ip) if isinstance(ip, ipaddress.IPv6Address) else ip


def _is_local(ip: Ip) -> bool:
    return ip.is_loopback or ip.is_unspecified


def _names_loopback(host: str) -> bool:
    with contextlib.suppress(BatonError):
        return is_loopback(ip_of(host))
    return False
