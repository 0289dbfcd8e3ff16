"""A graph's processes as pods run them: one of each kind, on no particular node."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from baton.errors import BatonError
from baton.frontend.settings import INNER_HOST, FrontendSettings
from baton.gateways.settings import API_KEY_VARIABLE, GatewaySettings
from baton.graph.plan import front_launches
from baton.graph.plan.context import PlanContext
from baton.graph.plan.group_config import resolve_group
from baton.graph.plan.launch import Launch
from baton.graph.plan.namespaces import with_suffixes
from baton.graph.plan.open_gateways import behind_open_gateway
from baton.graph.plan.worker_launches import worker_launch
from baton.graph.render.engines import explicit_engines, with_engine
from baton.graph.spec.graph import DEFAULT_KUBERNETES_SECRET, Graph, Group, Secret
from baton.graph.spec.problems import Problems
from baton.settings.schema.flags import fields_set, parse
from baton.settings.schema.setting import settings_of
from baton.settings.worker import WorkerSettings

SYSTEM_PORT = 9090  # the one that Dynamo's operator scrapes
CONTROL_PORT = 9091

_LAST_PORT = 65535
_INNER_PORT_OFFSET = 10_000
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_MACHINE_VARIABLES = (_VISIBLE_GPUS, "BATON_STATE_DIR")


@dataclass(frozen=True)
class PodLaunches:
    frontend: Launch
    gateway: Launch | None  # the one that the Service leads to, guarded or open
    workers: dict[str, Launch]  # by group
    suffixes: Mapping[str, str]  # of each served name's namespace


def pod_launches(
    graph: Graph, shared_env: Mapping[str, str], *, sets_suffixes: bool = True
) -> PodLaunches:
    """`shared_env` tells workers and frontends where discovery is.

    Without `sets_suffixes`, the caller must keep the models' namespaces apart.
    """
    if graph.balance_argv is not None:
        raise BatonError(
            f"{graph.place('balance')}: balance: the balancer changes roles through `baton up`, "
            "which pods do not run; leave it out with `--set balance=`, or use `--to slurm`"
        )
    unplaced = replace(
        graph,
        nodes={},
        frontend_nodes=(None,) * len(graph.frontend_nodes),
        groups=tuple(_unplaced(graph, group) for group in graph.groups),
        env=graph.env | dict(shared_env),
    )
    context, problems = PlanContext(unplaced, None, {}), Problems()
    suffixes = with_suffixes(context).suffixes
    context = replace(context, suffixes=suffixes if sets_suffixes else {})
    # A pod that is not on the CPU has a GPU, and its image is TensorRT-LLM's by default.
    engines = explicit_engines(context, lambda _: True)
    groups = [with_engine(group, engines.get(group.name)) for group in unplaced.groups]
    workers = {group.name: _worker(context, group) for group in groups}
    frontends = front_launches.frontend_launches(context, list(workers.values()), None, problems)
    problems.raise_any()
    frontend, gateway = frontends[0][0], None
    if graph.gateway_argv is None:
        frontend = _listening(frontend, FrontendSettings, _wildcard(frontend))
        if graph.has_open_gateways:
            port = _inner_port(frontend)
            frontend, gateway = behind_open_gateway(context, frontend, port)
            gateway = replace(gateway, host=frontend.host, port=frontend.port)
            frontend = replace(frontend, host=INNER_HOST, port=port)
    else:
        frontend = _listening(frontend, FrontendSettings, "127.0.0.1")
        gateways = front_launches.gateway_launches(context, [frontend], problems)
        problems.raise_any()
        gateway = _listening(gateways[0], GatewaySettings, _wildcard(gateways[0]))
        gateway = _with_optional_secret(gateway, API_KEY_VARIABLE)
    for launch in (frontend, *workers.values()):
        _check_discovery(graph, launch)
    return PodLaunches(frontend, gateway, workers, suffixes)


def unsupported_notes(graph: Graph) -> Iterator[str]:
    """What the graph asks for that pods do not do."""
    for node in graph.nodes.values():
        if node.env or node.secrets:
            yield f"Kubernetes chooses the nodes, so the `env` of the node {node.name} is left out."
    for group in graph.groups:
        if group.restart == "never":
            yield f"Kubernetes starts the workers of {group.name} again, despite `restart: never`."
        if _VISIBLE_GPUS in graph.env | group.env or any(map(_names_a_gpu, group.argv)):
            yield f"Kubernetes chooses the GPUs of {group.name}, so their numbers are left out."
    for model in dict.fromkeys(group.model or graph.model or "" for group in graph.groups):
        is_beside = os.path.isdir(graph.path.parent / model)  # noqa: PTH112
        if model.startswith(("/", ".", "~")) or is_beside:
            yield f"The model {model!r} is a folder: put it into the image, or mount it."


def place_of(graph: Graph, launch: Launch) -> str:
    place = graph.place("workers", launch.group) if launch.worker else graph.place(launch.role)
    return f"{place}: {launch.group}"


def fields_set_in(launch: Launch) -> frozenset[str]:
    """The settings that the graph gives a worker or a frontend."""
    return fields_set(
        WorkerSettings if launch.worker else FrontendSettings, launch.argv, launch.env
    )


def without_flags(cls: type, argv: Sequence[str], *names: str) -> tuple[str, ...]:
    """`argv` without the flags of the named settings."""
    flags = {
        flag for setting in settings_of(cls) if setting.name in names for flag in setting.flags
    }
    return tuple(word for word in argv if word.partition("=")[0] not in flags)


def _unplaced(graph: Graph, group: Group) -> Group:
    on_cpu = bool(group.nodes) and all(graph.nodes[name].gpus == 0 for name in group.nodes)
    argv = tuple("--device=cuda" if _names_a_gpu(word) else word for word in group.argv)
    return replace(group, nodes=(), gpus=0 if on_cpu else group.gpus, argv=argv)


def _names_a_gpu(word: str) -> bool:
    return bool(re.fullmatch(r"--device=cuda:\d+", word))


def _worker(context: PlanContext, group: Group) -> Launch:
    config = resolve_group(context, group, None)
    settings = config.worker.settings
    env = dict(config.environment.values)
    for name in _MACHINE_VARIABLES:
        env.pop(name, None)
    if not env.get("DYN_SYSTEM_PORT", "").strip().isdecimal() or not int(env["DYN_SYSTEM_PORT"]):
        env["DYN_SYSTEM_PORT"] = str(SYSTEM_PORT)
    port = settings.control_port or CONTROL_PORT
    _check_ports(group, int(env["DYN_SYSTEM_PORT"]), port)
    argv = without_flags(
        WorkerSettings, config.argv, "control_host", "control_port", "migration_limit"
    )
    launch = replace(
        worker_launch(context, group, 0, config),
        name=group.name,
        argv=(*argv, f"--control-port={port}"),
        env=env,
        gpus=1 if config.gpus is None else config.gpus,
        port=port,
    )
    return _with_optional_secret(launch, "HF_TOKEN")


def _check_ports(group: Group, system: int, control: int) -> None:
    where = f"{group.place}: {group.name}"
    if system > _LAST_PORT:
        raise BatonError(f"{where}: DYN_SYSTEM_PORT: {system} is not a port")
    if system == control:
        raise BatonError(
            f"{where}: in a pod, `control-port` and DYN_SYSTEM_PORT would both be {control}; "
            f"they are {CONTROL_PORT} and {SYSTEM_PORT} unless the graph sets them"
        )


def _with_optional_secret(launch: Launch, variable: str) -> Launch:
    """Under `baton up` the process would inherit it."""
    if variable in launch.env or variable in launch.secrets:
        return launch
    secret = Secret(variable, DEFAULT_KUBERNETES_SECRET, variable, optional=True)
    return replace(launch, secrets=launch.secrets | {variable: secret})


def _inner_port(frontend: Launch) -> int:
    """A pod has its loopback to itself, so any port will do but those that Linux hands out."""
    assert frontend.port
    return _INNER_PORT_OFFSET + (frontend.port + 1) % _INNER_PORT_OFFSET


def _wildcard(launch: Launch) -> str:
    return "::" if ":" in (launch.host or "") else "0.0.0.0"


def _listening(launch: Launch, cls: type, host: str) -> Launch:
    """The port is a flag too, since Dynamo's operator sets a variable for it."""
    argv = without_flags(cls, launch.argv, "host", "port")
    return replace(launch, argv=(*argv, f"--host={host}", f"--port={launch.port}"), host=host)


def _check_discovery(graph: Graph, launch: Launch) -> None:
    if "discovery_backend" not in fields_set_in(launch):
        return
    worker = launch.worker
    settings = worker.settings if worker else parse(FrontendSettings, launch.argv, launch.env)
    if (backend := settings.discovery_backend) in ("file", "mem"):
        raise BatonError(
            f"{place_of(graph, launch)}: pods cannot find each other by {backend} discovery; "
            "remove `discovery-backend`"
        )
