"""Which nodes a graph's groups, frontends and discovery servers are on."""

from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from baton.graph.spec.graph import Discovery, Node, Server
from baton.graph.spec.problems import Problems
from baton.graph.spec.schema import DiscoveryKeys, EtcdKeys, FrontendKeys, GroupKeys, NatsKeys
from baton.graph.spec.secrets import has_credentials
from baton.settings.schema.suggestions import suggestion
from baton.settings.schema.yaml_file import Section

_ETCD_PORT = 2379
_NATS_PORT = 4222


def named_nodes(
    keys: FrontendKeys | GroupKeys, nodes: Mapping[str, Node], problems: Problems
) -> tuple[str, ...]:
    """The nodes under `node` or `nodes`."""
    if keys.node is None:
        return _existing(keys.nodes or (), keys.section, "nodes", nodes, problems)
    if keys.nodes is not None:
        problems.add(keys.section, "nodes", "`node` is given too; keep one")
    return _existing(keys.node, keys.section, "node", nodes, problems)


def _existing(
    names: Sequence[str], section: Section, key: str, nodes: Mapping[str, Node], problems: Problems
) -> tuple[str, ...]:
    for name in names:
        if name not in nodes:
            hint = suggestion(name, nodes) or "; list it under the graph's `nodes`"
            problems.add(section, key, f"there is no node {name!r}{hint}")
    return tuple(name for name in names if name in nodes)


def default_nodes(nodes: Mapping[str, Node], on_cpu: bool, taken: int) -> tuple[str, ...]:
    """The nodes of a group that names none, rotated past those of `taken` earlier workers."""
    names = [name for name, node in nodes.items() if on_cpu or node.gpus != 0] or list(nodes)
    first = taken % len(names) if names else 0
    return (*names[first:], *names[:first])


def frontend_nodes(
    frontend: FrontendKeys, nodes: Mapping[str, Node], problems: Problems
) -> tuple[str | None, ...]:
    names = named_nodes(frontend, nodes, problems) or (next(iter(nodes), None),)
    return tuple(names[n % len(names)] for n in range(frontend.replicas or len(names)))


def read_discovery(
    keys: DiscoveryKeys, nodes: Mapping[str, Node], home: str | None, problems: Problems
) -> Discovery:
    """`home` is the node for a server that names none."""
    etcd = nats = None
    if nodes or keys.etcd:
        etcd = _server(keys.etcd or EtcdKeys.model_construct(), nodes, home, problems)
    if keys.nats:
        nats = _server(keys.nats, nodes, home, problems)
    if etcd is None:
        return Discovery(nats=nats)
    node, port = (etcd.node, etcd.port) if etcd.started else (home, _ETCD_PORT)
    return Discovery(etcd, nats, node, keys.events_port or port + 2)


def _server(
    keys: EtcdKeys | NatsKeys, nodes: Mapping[str, Node], home: str | None, problems: Problems
) -> Server:
    section = keys.section
    is_etcd = isinstance(keys, EtcdKeys)
    scheme, default_port = ("http", _ETCD_PORT) if is_etcd else ("nats", _NATS_PORT)
    if not keys.address:
        name = home
        if keys.node and _existing([keys.node], section, "node", nodes, problems):
            name = keys.node
        port = keys.port or default_port
        peer_port = (keys.peer_port or port + 1) if isinstance(keys, EtcdKeys) else 0
        return Server.on(nodes[name] if name else None, scheme, port, peer_port)
    for key in keys.model_dump(by_alias=True, exclude_none=True, exclude={"address", "section"}):
        problems.add(section, key, "with an `address`, Baton starts no server; keep one of the two")
    urls = tuple(url if "://" in url else f"{scheme}://{url}" for url in keys.address)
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
