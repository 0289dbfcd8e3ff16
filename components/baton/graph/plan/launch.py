"""One process of a graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.graph.plan.placement import Placement
from baton.graph.spec.graph import Secret
from baton.runtime.process import python_command
from baton.settings.engine_choice import builtin_reason
from baton.settings.resolve import ResolvedWorker


@dataclass(frozen=True)
class Launch:
    name: str
    role: str
    module: str
    argv: tuple[str, ...]
    env: dict[str, str] = field(repr=False)
    restart: str
    drain_seconds: float
    heartbeat_seconds: float = 0  # 0 watches no heartbeat
    group: str = ""  # the role, if it is not a worker
    nodes: tuple[str, ...] = ()  # it starts on the first, and spans them all
    gpus: int | None = None  # on all its nodes together. None: one, if there is one
    host: str | None = None  # where a frontend or a gateway listens
    port: int | None = None
    worker: ResolvedWorker | None = field(default=None, repr=False)
    placement: Placement | None = None  # on its first node, if the GPUs there are known
    wrapper: tuple[str, ...] = ()  # the words before the command, such as those of `mpirun`
    secrets: dict[str, Secret] = field(default_factory=dict)
    wrapper_end: tuple[str, ...] = ()
    wrapper_env: dict[str, str] = field(default_factory=dict, repr=False)  # it may hold secrets
    start_seconds: float = 0  # 0 is no limit
    program: str | None = None  # a server, such as etcd, that runs in place of `module`
    group_env: dict[str, str] = field(default_factory=dict)  # the part of `env` that its group sets
    suffix: str = ""  # of its model's namespace
    gpu_choices: tuple[str, ...] = ()  # those that it could have instead of its own

    @property
    def command(self) -> tuple[str, ...]:
        program = (self.program,) if self.program else python_command(self.module)
        return (*self.wrapper, *program, *self.argv, *self.wrapper_end)

    def environ(self, inherited: Mapping[str, str]) -> dict[str, str]:
        environ = {**inherited, **self.env, **self.wrapper_env}
        if not self.program:
            return environ
        # etcd reads ETCD_ variables as its own flags, and would ask a proxy for its own address.
        kept = {name: value for name, value in environ.items() if not name.startswith("ETCD_")}
        return kept | {"no_proxy": "*", "NO_PROXY": "*"}

    @property
    def node(self) -> str | None:
        return self.nodes[0] if self.nodes else None

    @property
    def model(self) -> str | None:
        """A worker's served name."""
        return self.worker.served_model_name if self.worker else None

    @property
    def host_cache_gb(self) -> float:
        """On all its nodes together."""
        if self.worker is None or self.role == "encode":  # it has no KV cache
            return 0.0
        return self.worker.settings.host_cache_gb

    @property
    def expects_trtllm(self) -> bool:
        """For a machine that was not probed. Several GPUs under `auto` often mean that engine."""
        if self.worker is None or builtin_reason(self.worker.settings):
            return False
        return self.worker.engine == "trtllm" or (self.gpus or 0) > 1

    @property
    def public_env(self) -> dict[str, str]:
        """What may be written to a file."""
        return {name: value for name, value in self.env.items() if name not in self.secrets}
