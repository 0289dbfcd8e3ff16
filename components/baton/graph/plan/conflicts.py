"""Finds processes that would take the same port or name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from baton.graph.plan.context import PlanContext
from baton.graph.plan.launch import Launch
from baton.graph.spec.problems import Problems

_ANY_HOST = ("0.0.0.0", "::", None)
_PORT_VARIABLES = ("DYN_SYSTEM_PORT", "DYN_TCP_RPC_PORT")


@dataclass(frozen=True)
class _Listener:
    owner: str
    node: str | None
    host: str | None  # None: not known here
    port: int
    keys: tuple[str, ...]  # the path of the key that sets its port


def check_conflicts(context: PlanContext, launches: Sequence[Launch], problems: Problems) -> None:
    graph = context.graph
    names = {launch.name for launch in launches if not launch.worker}
    listeners = list(_servers(context))
    for launch in launches:
        listeners += _listeners(launch)
        if launch.worker and launch.name in names:
            problems.append(
                f"{graph.place('workers', launch.group)}: {launch.group}: its worker would be "
                f"named {launch.name}, like another process; rename the group"
            )
    taken: dict[tuple[str | None, int], list[_Listener]] = {}
    for new in listeners:
        # A plan for a scheduler has no hardware, and its nodes get their addresses later.
        machine = graph.nodes[new.node].address if new.node and context.hardware else new.node
        earlier = taken.setdefault((machine, new.port), [])
        if overlapping := [old for old in earlier if _overlap(old.host, new.host)]:
            problems.append(_message(context, overlapping[0], new))
        earlier.append(new)


def fixed_ports(launch: Launch) -> list[int]:
    return [listener.port for listener in _listeners(launch)]


def _overlap(host: str | None, other: str | None) -> bool:
    return host == other or host in _ANY_HOST or other in _ANY_HOST


def _message(context: PlanContext, old: _Listener, new: _Listener) -> str:
    graph = context.graph
    is_written = graph.place(*new.keys) != graph.place(*new.keys[:-1])
    blamed = new if is_written or graph.place(*old.keys) == str(graph.path) else old
    fix = f"choose another `{'.'.join(blamed.keys)}`"
    if old.keys == new.keys and new.keys[0] == "workers":
        fix = f"remove `{new.keys[-1]}`, and each worker takes a free port"
    return (
        f"{graph.place(*blamed.keys)}: {old.owner} and {new.owner} would both listen on port "
        f"{new.port} of {context.describe(new.node)}; {fix}"
    )


def _servers(context: PlanContext) -> Iterator[_Listener]:
    discovery = context.graph.discovery
    etcd, nats = discovery.etcd, discovery.nats
    if etcd and etcd.started:
        yield _Listener("etcd", etcd.node, None, etcd.port, ("discovery", "etcd", "port"))
        keys = ("discovery", "etcd", "peer-port")
        yield _Listener("etcd's peer port", etcd.node, None, etcd.peer_port, keys)
    if nats and nats.started:
        yield _Listener("NATS", nats.node, None, nats.port, ("discovery", "nats", "port"))
    if etcd and not nats:
        for port in (discovery.events_port, discovery.events_port + 1):
            node = discovery.events_node
            yield _Listener("the event broker", node, None, port, ("discovery", "events-port"))


def _listeners(launch: Launch) -> Iterator[_Listener]:
    name, node = launch.name, launch.node
    if launch.port:
        yield _Listener(name, node, launch.host, launch.port, (launch.role, "port"))
    if not launch.worker:
        return
    group, settings = ("workers", launch.group), launch.worker.settings
    if port := settings.control_port:
        yield _Listener(name, node, settings.control_host, port, (*group, "args", "control-port"))
    for variable in _PORT_VARIABLES:
        text = launch.env.get(variable, "").strip()
        if text.isdecimal() and len(text) <= 5 and int(text):
            yield _Listener(name, node, None, int(text), (*group, "env", variable))
