"""From a graph to the command line and environment of each of its processes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from baton.errors import BatonError
from baton.frontend.settings import FrontendSettings
from baton.graph.hardware import Hardware, listed_gpus
from baton.graph.placement import Demand, Placement, place
from baton.graph.schema import Graph, Group
from baton.settings.declare import parse
from baton.settings.resolve import ResolvedWorker, resolve


@dataclass(frozen=True)
class Launch:
    """One process: `python -m module *argv`, with `env` added to the supervisor's own."""

    name: str
    role: str
    module: str
    argv: tuple[str, ...]
    env: dict[str, str]
    restart: str
    drain_seconds: float
    heartbeat_seconds: float = 0  # 0 watches no heartbeat


@dataclass(frozen=True)
class Plan:
    name: str
    frontend: FrontendSettings
    workers: tuple[ResolvedWorker, ...]  # one for each replica
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class _Replica:
    name: str
    group: Group
    argv: tuple[str, ...]
    worker: ResolvedWorker


def make_plan(
    graph: Graph,
    hardware: Hardware,
    environ: Mapping[str, str],
    *,
    model: str | None = None,
    port: int | None = None,
) -> Plan:
    """`model` and `port` overrule the graph's. Raises for a setting that a worker would refuse."""
    model_argv = _model_argv(graph, model)
    replicas = [each for group in graph.groups for each in _replicas(group, model_argv, environ)]
    workers = tuple(replica.worker for replica in replicas)
    argv = graph.frontend_argv + (() if port is None else (f"--port={port}",))
    argv = _migration_argv(graph, workers) + argv
    frontend = parse(FrontendSettings, argv, environ)
    launches = [
        Launch(
            "frontend", "frontend", "baton.frontend", argv, {}, "on-failure", frontend.drain_seconds
        )
    ]
    threads = environ.get("OMP_NUM_THREADS") or str(max(1, hardware.cores // len(replicas)))
    placements = place([_demand(replica, hardware) for replica in replicas], hardware.gpus)
    for replica, placement in zip(replicas, placements, strict=True):
        launches.append(_launch(replica, placement, threads))
    watched = (replace(each, heartbeat_seconds=graph.heartbeat_seconds) for each in launches)
    return Plan(graph.name, frontend, workers, tuple(watched))


def _model_argv(graph: Graph, model: str | None) -> tuple[str, ...]:
    if model:
        return (f"--model={model}",)
    if not graph.model:
        raise BatonError(f"{graph.path} names no model; add `model: NAME`, or pass --model")
    beside = graph.path.parent / graph.model
    if beside.is_dir() and str(beside) != graph.model:
        return f"--model={beside.absolute()}", f"--served-model-name={graph.model}"
    return (f"--model={graph.model}",)


def _replicas(
    group: Group, model_argv: Sequence[str], environ: Mapping[str, str]
) -> list[_Replica]:
    argv = (*model_argv, f"--disaggregation-mode={group.role}", *group.argv)
    try:
        worker = resolve(argv, {**environ, **group.env})
    except BatonError as error:
        raise BatonError(f"{group.place}: {group.name}: {error}") from None
    return [_Replica(f"{group.name}-{n}", group, argv, worker) for n in range(group.replicas)]


def _migration_argv(graph: Graph, workers: Sequence[ResolvedWorker]) -> tuple[str, ...]:
    """Older launch scripts give the limit to workers, but the frontend is what migrates."""
    limits = {worker.settings.migration_limit for worker in workers}
    flags = {f"--migration-limit={limit}" for limit in limits if limit is not None}
    every = flags | {flag for flag in graph.frontend_argv if flag.startswith("--migration-limit=")}
    if len(every) > 1:
        raise BatonError(
            f"{graph.path}: migration-limit has more than one value; set it once, under `frontend`"
        )
    return tuple(flags)


def _demand(replica: _Replica, hardware: Hardware) -> Demand:
    settings, env = replica.worker.settings, replica.group.env
    if settings.device == "cpu":
        return Demand(replica.name, 0)
    count = settings.tensor_parallel_size * settings.pipeline_parallel_size
    count = min(count, settings.gpus_per_node or count)
    share = settings.gpu_memory_share if settings.gpu_memory_share < 1 else None
    if "CUDA_VISIBLE_DEVICES" not in env and ":" not in settings.device:
        return Demand(replica.name, count, share=share)
    visible = listed_gpus(env.get("CUDA_VISIBLE_DEVICES", ",".join(hardware.gpus)))
    first = int(settings.device.partition(":")[2] or 0)
    return Demand(replica.name, count, visible[first : first + count], share)


def _launch(replica: _Replica, placement: Placement, threads: str) -> Launch:
    group, settings = replica.group, replica.worker.settings
    argv = tuple(flag for flag in replica.argv if not flag.startswith("--migration-limit="))
    env = {"OMP_NUM_THREADS": threads}
    if placement.gpus and ":" not in settings.device:  # `cuda:N` counts within the outer list
        env["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
    if placement.share < 1:
        argv += (f"--gpu-memory-share={placement.share:.4g}",)
    return Launch(
        replica.name,
        group.role,
        "worker",
        argv,
        env | group.env,
        group.restart,
        settings.drain_seconds,
    )
