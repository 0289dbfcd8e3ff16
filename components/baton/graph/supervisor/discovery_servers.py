"""What a graph's nodes share: etcd, NATS and the event broker, and how processes find them."""

import asyncio
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from baton.errors import BatonError
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.spec.graph import Server
from baton.graph.supervisor.console import Console
from baton.runtime.addresses import accepts, check_free, host_and_port, http_url
from baton.runtime.binding import ip_of, is_loopback, node_variables
from baton.runtime.etcd import ENDPOINTS_VARIABLE
from baton.runtime.state import StateDir

_PROGRAMS = {"etcd": ("etcd", "etcd-server"), "nats": ("nats-server", "nats-server")}
_NATS_PORT = 4222
_PROGRESS_POLLS, _POLL_SECONDS = 100, 0.1


def own_address(plan: LaunchPlan) -> str:
    return ip_of(plan.node.address) if plan.node else "127.0.0.1"


def runs_here(plan: LaunchPlan, server: Server | None) -> bool:
    return bool(server and server.started and server.node == plan.node_name)


def cluster_variables(plan: LaunchPlan, environ: Mapping[str, str]) -> dict[str, str]:
    """The environment for this node's processes. The user's own addresses to bind win."""
    discovery, defaults, fixed = plan.graph.discovery, {}, {}
    if discovery.etcd:
        fixed = {ENDPOINTS_VARIABLE: ",".join(discovery.etcd.urls)}
    if discovery.nats:
        fixed["NATS_SERVER"] = ",".join(discovery.nats.urls)
    if plan.node or runs_here(plan, discovery.etcd):
        try:
            _check_not_loopback(plan)
            defaults = node_variables(plan.node.address if plan.node else own_address(plan))
        except BatonError as error:
            assert plan.node is not None
            raise BatonError(f"{plan.node.place}: {plan.node.name}: {error}") from None
        if not discovery.nats:
            defaults["DYN_ZMQ_BROKER_URL"] = "xsub={} , xpub={}".format(*_broker_addresses(plan))
    given = {name: value for name, value in environ.items() if value or name not in defaults}
    return defaults | given | fixed


def start_events(plan: LaunchPlan, environ: Mapping[str, str]) -> None:
    """Without a broker, each of Dynamo's publishers would listen on every interface."""
    discovery = plan.graph.discovery
    if not (plan.node or runs_here(plan, discovery.etcd)):
        return
    addresses = _broker_addresses(plan)
    is_ours = addresses[0] in environ.get("DYN_ZMQ_BROKER_URL", "")
    if is_ours and discovery.events_node == plan.node_name:
        from baton.frontend.broker import start_cluster_broker  # only this node needs ZeroMQ

        for port in (discovery.events_port, discovery.events_port + 1):
            check_free(own_address(plan), port, "discovery.events-port")
        start_cluster_broker(addresses)


def server_launches(plan: LaunchPlan, state_dir: StateDir) -> Iterator[Launch]:
    etcd, nats = plan.graph.discovery.etcd, plan.graph.discovery.nats
    host = own_address(plan)
    if etcd and runs_here(plan, etcd):
        check_free("127.0.0.1", etcd.peer_port, "discovery.etcd.peer-port")
        data = state_dir.graph / "etcd"
        shutil.rmtree(data, ignore_errors=True)  # it would list the last run's workers
        clients, peers = http_url(host, etcd.port), http_url("127.0.0.1", etcd.peer_port)
        flags = {
            "data-dir": data,
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
            "auto-compaction-retention": "1h",
            "logger": "zap",
            "log-level": "error",
        }
        yield _launch(plan, "etcd", etcd, flags)
    if nats and runs_here(plan, nats):
        yield _launch(plan, "nats", nats, {"addr": host, "port": nats.port})


async def until_nats_listens(plan: LaunchPlan, console: Console) -> None:
    urls = plan.graph.discovery.nats.urls if plan.graph.discovery.nats else ()
    servers = [(url.hostname or "", url.port or _NATS_PORT) for url in map(urlsplit, urls)]
    polls = 0
    while servers and not any([await accepts(*server) for server in servers]):
        polls += 1
        if polls % _PROGRESS_POLLS == 0:
            console.log(f"Waiting for NATS at {host_and_port(*servers[0])}")
        await asyncio.sleep(_POLL_SECONDS)


def find_program(role: str) -> str:
    name, package = _PROGRAMS[role]
    # The PATH of an ssh command lacks the interpreter's environment, and a user's /usr/sbin.
    path = shutil.which(name) or shutil.which(name, path=f"{Path(sys.executable).parent}:/usr/sbin")
    if path is None:
        raise BatonError(
            f"{name} is not installed here; install it (Debian: {package}), or give the "
            f"address of a running one as discovery.{role}.address"
        )
    return path


def _launch(plan: LaunchPlan, role: str, server: Server, flags: Mapping[str, object]) -> Launch:
    host = own_address(plan)
    check_free(host, server.port, f"discovery.{role}.port")
    argv = tuple(f"--{flag}={value}" for flag, value in flags.items())
    nodes = (plan.node.name,) if plan.node else ()
    launch = Launch(
        role, role, "", argv, {}, "always", 0, host=host, port=server.port, group=role, nodes=nodes
    )
    return replace(launch, start_seconds=plan.graph.start_seconds, program=find_program(role))


def _broker_addresses(plan: LaunchPlan) -> tuple[str, str]:
    discovery = plan.graph.discovery
    node = discovery.events_node
    host = ip_of(plan.graph.nodes[node].address) if node else "127.0.0.1"
    port = discovery.events_port
    return f"tcp://{host_and_port(host, port)}", f"tcp://{host_and_port(host, port + 1)}"


def _check_not_loopback(plan: LaunchPlan) -> None:
    """Debian, for one, resolves a machine's own name to 127.0.1.1."""
    if plan.node and is_loopback(ip := own_address(plan)):
        for other in plan.graph.nodes.values():
            if not is_loopback(ip_of(other.address)):
                raise BatonError(
                    f"{plan.node.address} is {ip} here, which the node {other.name} cannot "
                    "reach; give this node's IP address"
                )
