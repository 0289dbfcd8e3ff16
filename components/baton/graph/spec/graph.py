"""A graph and its parts, as read from its file. No `env` here holds a secret."""

from dataclasses import dataclass, field
from pathlib import Path

from baton.runtime.addresses import http_url
from baton.settings.schema.yaml_file import Section

MAX_REPLICAS = 256
MAX_GPUS = 4096
DEFAULT_KUBERNETES_SECRET = "baton-secrets"


@dataclass(frozen=True)
class Secret:
    """A value that files and command lines only refer to."""

    variable: str  # the variable of `baton up` that holds it
    name: str  # the Kubernetes Secret that holds it
    key: str  # and its key there
    optional: bool = False
    value: str | None = field(default=None, repr=False)
    problem: str | None = None  # why a process that needs it cannot start here
    sources: tuple[str, ...] = field(default=(), compare=False)  # the variables it is made from


@dataclass(frozen=True)
class Node:
    name: str
    place: str  # file:line
    address: str
    gpus: int | None = None  # None: as many as it turns out to have
    ssh: str | None = None
    ssh_options: tuple[str, ...] = ()
    python: str | None = None
    workdir: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, Secret] = field(default_factory=dict)


@dataclass(frozen=True)
class Group:
    """Workers that are alike."""

    name: str
    place: str  # file:line
    role: str
    replicas: int
    argv: tuple[str, ...]
    env: dict[str, str]
    restart: str
    nodes: tuple[str, ...] = ()  # its replicas go round these
    gpus: int | None = None  # of one worker, on all its nodes together
    nodes_per_worker: int = 1
    image: str | None = None
    secrets: dict[str, Secret] = field(default_factory=dict)
    model: str | None = None  # None: the graph's

    @property
    def first_node(self) -> str | None:
        return self.nodes[0] if self.nodes else None

    def nodes_of(self, replica: int) -> tuple[str, ...]:
        """Every node works this out alike, whatever the number of replicas."""
        if not self.nodes:
            return ()
        first = replica * self.nodes_per_worker % len(self.nodes)
        return self.nodes[first : first + self.nodes_per_worker]


@dataclass(frozen=True)
class Server:
    """etcd or NATS. `node`, `host` and the ports describe one that Baton starts."""

    urls: tuple[str, ...]
    started: bool = False
    node: str | None = None
    host: str = ""
    port: int = 0
    peer_port: int = 0

    @classmethod
    def on(cls, node: Node | None, scheme: str, port: int, peer_port: int = 0) -> "Server":
        host = node.address if node else "127.0.0.1"
        url = scheme + http_url(host, port).removeprefix("http")
        return cls((url,), True, node.name if node else None, host, port, peer_port)


@dataclass(frozen=True)
class Discovery:
    """Without etcd, the processes of one machine find each other through files."""

    etcd: Server | None = None
    nats: Server | None = None
    events_node: str | None = None
    events_port: int = 0  # with etcd, the event broker takes this port and the next


@dataclass(frozen=True)
class Graph:
    name: str
    path: Path
    model: str | None  # for the groups that name none
    frontend_argv: tuple[str, ...]
    groups: tuple[Group, ...]
    heartbeat_seconds: float
    start_seconds: float
    nodes: dict[str, Node]  # empty: it runs on one machine
    frontend_nodes: tuple[str | None, ...]  # one for each frontend
    frontend_env: dict[str, str]
    frontend_secrets: dict[str, Secret]
    discovery: Discovery
    has_open_gateways: bool  # false with `gateway: off`
    gateway_argv: tuple[str, ...] | None  # of the guarded one
    api_key: Secret | None
    balance_argv: tuple[str, ...] | None
    env: dict[str, str]
    secrets: dict[str, Secret]
    image: str | None
    text: str = field(repr=False)  # for another machine: nothing is left to fill in but secrets
    secret_values: dict[str, str] = field(repr=False)  # the variables that `text` needs
    document: Section = field(repr=False, compare=False)

    def group(self, name: str) -> Group:
        return next(group for group in self.groups if group.name == name)

    def place(self, *keys: str) -> str:
        """`file:line` of a key, or of the nearest one above it that the file has."""
        place, section = str(self.path), self.document
        for key in keys:
            written = {str(name): name for name in section} if isinstance(section, Section) else {}
            if key not in written:
                break
            place, section = section.places[written[key]], section[written[key]]
        return place
