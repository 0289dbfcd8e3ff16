"""One process of a graph."""

from dataclasses import dataclass, field

from baton.graph.plan.placement import Placement
from baton.graph.spec.graph import Secret
from baton.settings.resolve import ResolvedWorker


@dataclass(frozen=True)
class Launch:
    """`*wrapper python -m module *argv *wrapper_end`, with `env` added to the supervisor's own."""

    name: str
    role: str
    module: str
    argv: tuple[str, ...]
    env: dict[str, str] = field(repr=False)
    restart: str
    drain_seconds: float
    heartbeat_seconds: float = 0  # 0 watches no heartbeat
    group: str = ""  # for what is no worker, its role
    nodes: tuple[str, ...] = ()  # it starts on the first, and spans them all
    gpus: int | None = None  # on all its nodes together. None: one, if there is one
    host: str | None = None  # where a frontend or a gateway listens
    port: int | None = None
    worker: ResolvedWorker | None = field(default=None, repr=False)
    placement: Placement | None = None  # on its first node, if the GPUs there are known
    wrapper: tuple[str, ...] = ()
    secrets: dict[str, Secret] = field(default_factory=dict)
    wrapper_end: tuple[str, ...] = ()
    wrapper_env: dict[str, str] = field(default_factory=dict, repr=False)  # it may hold secrets
    start_seconds: float = 0  # 0 is no limit

    @property
    def node(self) -> str | None:
        return self.nodes[0] if self.nodes else None

    @property
    def public_env(self) -> dict[str, str]:
        """What may be written to a file."""
        return {name: value for name, value in self.env.items() if name not in self.secrets}
