"""The launches of a graph's workers, with the GPUs and cores of each node shared out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from baton.errors import BatonError
from baton.graph.plan.context import PlanContext
from baton.graph.plan.group_config import GroupConfig, resolve_group
from baton.graph.plan.hardware import listed_gpus
from baton.graph.plan.launch import Launch
from baton.graph.plan.mpi import under_mpirun
from baton.graph.plan.placement import GpuDemand, GpuShortageError, Placement, place
from baton.graph.spec.graph import Group
from baton.graph.spec.problems import Problems


def worker_launches(
    context: PlanContext,
    replicas: Mapping[str, range],
    running: Sequence[Launch],
    problems: Problems,
) -> list[Launch]:
    """The given replicas of each group, beside the `running` workers, which keep what they have."""
    launches: list[Launch] = []
    for group in context.graph.groups:
        if group.name in replicas:
            with problems.noted(f"{group.place}: {group.name}: "):
                launches += _unplaced(context, group, replicas[group.name])
    placements: dict[str, Placement] = {}
    # This node goes last so that its placements win, since only its GPUs are really known.
    for node in sorted(context.graph.nodes or (None,), key=context.is_here):
        with problems.noted():
            placements |= _place(context, node, running, launches)
    here = (launch for launch in (*running, *launches) if context.shares_machine(launch.node))
    shares_here = sum(map(_core_shares, here))
    return [
        _placed(context, launch, placements.get(launch.name), shares_here) for launch in launches
    ]


def _unplaced(context: PlanContext, group: Group, replicas: range) -> list[Launch]:
    span = group.nodes_per_worker
    if span > 1 and replicas.stop * span > len(group.nodes):
        raise BatonError(f"{replicas.stop} workers of {span} nodes need more under its `nodes`")
    # A group with no replicas is checked too, since `baton scale` may give it some.
    nodes = {n: group.nodes_of(n)[0] if group.nodes else None for n in replicas or (0,)}
    configs = {node: resolve_group(context, group, node) for node in dict.fromkeys(nodes.values())}
    return [worker_launch(context, group, n, configs[nodes[n]]) for n in replicas]


def worker_launch(context: PlanContext, group: Group, n: int, config: GroupConfig) -> Launch:
    """Replica `n` of a group, before it is given GPUs."""
    nodes = group.nodes_of(n)
    launch = Launch(
        name=f"{group.name}-{n}",
        role=group.role,
        module="worker",
        argv=tuple(flag for flag in config.argv if not flag.startswith("--migration-limit=")),
        env=config.environment.values,
        restart=group.restart,
        drain_seconds=config.worker.settings.drain_seconds,
        heartbeat_seconds=context.graph.heartbeat_seconds,
        start_seconds=context.graph.start_seconds,
        group=group.name,
        nodes=nodes,
        gpus=config.gpus,
        worker=config.worker,
        secrets=config.environment.secrets,
        group_env=group.env,
        suffix=context.suffixes.get(config.worker.served_model_name, ""),
    )
    return under_mpirun(context, group, launch) if len(nodes) > 1 else launch


def _place(
    context: PlanContext, node: str | None, running: Sequence[Launch], new: Sequence[Launch]
) -> dict[str, Placement]:
    """The placements of the workers that start on `node`."""
    gpus = context.gpus(node)
    if gpus is None:
        return {}
    sharers = set(context.nodes_sharing_gpus(node))
    there = {
        launch.name: launch for launch in (*running, *new) if sharers & set(launch.nodes or (None,))
    }
    demands = [_demand(context, launch, node, gpus) for launch in there.values()]
    try:
        placements = place(demands, gpus)
    except GpuShortageError as error:
        where = context.graph.place("workers", there[error.name].group, "gpus")
        raise BatonError(f"{where}: too few GPUs on {context.describe(node)}: {error}") from None
    pairs = zip(there.values(), placements, strict=True)
    return {launch.name: placement for launch, placement in pairs if launch.node in sharers}


def _demand(
    context: PlanContext, launch: Launch, node: str | None, gpus: tuple[str, ...]
) -> GpuDemand:
    assert launch.worker
    name, settings, group = launch.name, launch.worker.settings, context.graph.group(launch.group)
    if launch.gpus == 0:
        return GpuDemand(name, 0)
    count = (launch.gpus or 1) // max(len(launch.nodes), 1)
    count = min(count, settings.gpus_per_node or count)
    if len(launch.nodes) > 1:  # TensorRT-LLM numbers the ranks of each node from its first GPU
        return GpuDemand(name, count, gpus[:count], 1.0, required=True)
    if launch.placement:
        return GpuDemand(name, count, launch.placement.gpus, launch.placement.share)
    own = settings.gpu_memory_share if settings.gpu_memory_share < 1 else None
    share = own or (1.0 if group.gpus else None)
    # Where it is about to run, an engine that finds no GPU at all says so itself.
    required = bool(group.gpus) or (count > 1 and not context.runs_here(node))
    if "CUDA_VISIBLE_DEVICES" not in group.env and ":" not in settings.device:
        return GpuDemand(name, count, None, share, required)
    visible = listed_gpus(group.env.get("CUDA_VISIBLE_DEVICES", ",".join(gpus)))
    first = int(settings.device.partition(":")[2] or 0)
    return GpuDemand(name, count, visible[first : first + count], share, required)


def _core_shares(launch: Launch) -> int:
    """The built-in engine divides its worker's threads among its ranks."""
    assert launch.worker
    return launch.worker.settings.tensor_parallel_size if launch.worker.engine == "builtin" else 1


def _placed(
    context: PlanContext, launch: Launch, placement: Placement | None, shares_here: int
) -> Launch:
    launch = replace(launch, placement=placement)
    if not (context.hardware and placement and context.is_here(launch.node)) or launch.wrapper:
        return launch
    assert launch.worker
    threads = str(max(1, context.hardware.cores * _core_shares(launch) // shares_here))
    argv, env = launch.argv, {"OMP_NUM_THREADS": context.environ.get("OMP_NUM_THREADS") or threads}
    env |= launch.env
    if "CUDA_VISIBLE_DEVICES" not in context.graph.group(launch.group).env:
        # `cuda:N` counts within the outer list.
        if placement.gpus and ":" not in launch.worker.settings.device:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
            launch = replace(launch, gpu_choices=context.gpus(launch.node) or ())
        elif context.node and context.node.gpus == 0:
            env["CUDA_VISIBLE_DEVICES"] = ""
    if placement.share < 1:
        argv += (f"--gpu-memory-share={placement.share:.4g}",)
    return replace(launch, argv=argv, env=env)
