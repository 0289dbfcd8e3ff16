"""Which nodes a graph's groups, frontends and discovery servers are on."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from baton.graph.spec.graph import Discovery, Node, Server
from baton.graph.spec.problems import Problems
from baton.graph.spec.secrets import has_credentials
from baton.settings.schema.spelling import suggestion
from baton.settings.schema.yaml_file import Section

_ETCD_PORT = 2379
_NATS_PORT = 4222


def named_nodes(section: Section, nodes: Mapping[str, Node], problems: Problems) -> tuple[str, ...]:
    """The nodes under `node` or `nodes`."""
    if "node" in section and "nodes" in section:
        problems.add(section, "nodes", "`node` is given too; keep one")
    key = "node" if "node" in section else "nodes"
    value = section.get(key, ())
    names = (value,) if isinstance(value, str) else tuple(value)
    for name in names:
        if name not in nodes:
            hint = suggestion(name, nodes) or "; list it under the graph's `nodes`"
            problems.add(section, key, f"there is no node {name!r}{hint}")
    return tuple(name for name in names if name in nodes)


def default_nodes(nodes: Mapping[str, Node], on_cpu: bool, taken: int) -> tuple[str, ...]:
    """For a group that names none. It goes on from where `taken` earlier workers left off."""
    names = [name for name, node in nodes.items() if on_cpu or node.gpus != 0] or list(nodes)
    first = taken % len(names) if names else 0
    return (*names[first:], *names[:first])


def frontend_nodes(
    frontend: Section, nodes: Mapping[str, Node], problems: Problems
) -> tuple[str | None, ...]:
    names = named_nodes(frontend, nodes, problems) or (next(iter(nodes), None),)
    return tuple(names[n % len(names)] for n in range(frontend.get("replicas", len(names))))


def read_discovery(
    section: Section, nodes: Mapping[str, Node], home: str | None, problems: Problems
) -> Discovery:
    """`home` is the node of whatever names none."""
    etcd = nats = None
    if nodes or "etcd" in section:
        given = section.get("etcd", Section(section.place))
        etcd = _server(given, "http", _ETCD_PORT, nodes, home, problems)
    if "nats" in section:
        nats = _server(section["nats"], "nats", _NATS_PORT, nodes, home, problems)
    if etcd is None:
        return Discovery(nats=nats)
    node, port = (etcd.node, etcd.port) if etcd.started else (home, _ETCD_PORT)
    return Discovery(etcd, nats, node, section.get("events-port", port + 2))


def _server(
    section: Section,
    scheme: str,
    default_port: int,
    nodes: Mapping[str, Node],
    home: str | None,
    problems: Problems,
) -> Server:
    if not section.get("address"):
        name = next(iter(named_nodes(section, nodes, problems)), home)
        port = section.get("port", default_port)
        peer_port = section.get("peer-port", port + 1) if scheme == "http" else 0
        return Server.on(nodes[name] if name else None, scheme, port, peer_port)
    for key in section.keys() - {"address"}:
        problems.add(section, key, "with an `address`, Baton starts no server; keep one of the two")
    urls = tuple(url if "://" in url else f"{scheme}://{url}" for url in section["address"])
    for url in urls:
        if has_credentials(url):
            problems.add(section, "address", "give the credentials as variables, under `secrets`")
        elif not _is_server_url(url):
            example = f"{scheme}://10.0.0.1:{default_port}"
            problems.add(section, "address", f"expected a URL such as {example}, got {url!r}")
    return Server(urls)


def _is_server_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname and parts.port)
    except ValueError:
        return False
