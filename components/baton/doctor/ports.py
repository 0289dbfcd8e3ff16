"""Whether the ports that a graph will listen on here are free."""

from collections.abc import Iterator
from typing import NamedTuple

from baton.doctor.findings import Finding, failures, ok, warning
from baton.doctor.local_part import LocalPart
from baton.errors import BatonError
from baton.frontend.settings import FrontendSettings
from baton.runtime.addresses import check_free
from baton.runtime.binding import ip_of


class _Port(NamedTuple):
    host: str
    number: int
    key: str


def check_default_port() -> Finding:
    settings = FrontendSettings()
    try:
        check_free(settings.host, settings.port)
    except BatonError as error:
        problem, _, fix = str(error).partition("; ")
        return warning("ports", problem, fix or "choose another with --port")
    return ok("ports", f"{settings.port} is free")


def check_ports(part: LocalPart) -> Iterator[Finding]:
    free = []
    for port in _ports(part):
        try:
            check_free(ip_of(port.host), port.number, f"`{port.key}`")
            free.append(str(port.number))
        except BatonError as error:
            yield from failures("ports", error, "give an address that this machine has")
    if free:
        yield ok("ports", f"{', '.join(free)} {'is' if len(free) == 1 else 'are'} free")


def _ports(part: LocalPart) -> Iterator[_Port]:
    for launch in part.launches:
        if launch.host and launch.port:
            yield _Port(launch.host, launch.port, f"{launch.role}.port")
        if launch.worker and (number := launch.worker.settings.control_port):
            key = f"workers.{launch.group}.args.control-port"
            yield _Port(part.address(launch.node), number, key)
    discovery = part.graph.discovery
    etcd, nats = discovery.etcd, discovery.nats
    if etcd and etcd.started and etcd.node in part.nodes:
        yield _Port(etcd.host, etcd.port, "discovery.etcd.port")
        yield _Port("127.0.0.1", etcd.peer_port, "discovery.etcd.peer-port")
    if nats and nats.started and nats.node in part.nodes:
        yield _Port(nats.host, nats.port, "discovery.nats.port")
    has_broker = etcd and not nats and (etcd.started or part.graph.nodes)
    if has_broker and discovery.events_node in part.nodes:
        for number in (discovery.events_port, discovery.events_port + 1):
            yield _Port(part.address(discovery.events_node), number, "discovery.events-port")
