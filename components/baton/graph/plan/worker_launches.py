"""The launches of a graph's workers, with the GPUs and cores of each node shared out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from baton.errors import BatonError
from baton.graph.plan.context import Site
from baton.graph.plan.group_config import GroupPlan, plan_group
from baton.graph.plan.hardware import listed_gpus
from baton.graph.plan.launch import Launch
from baton.graph.plan.mpi import under_mpirun
from baton.graph.plan.placement import Demand, Placement, ShortageError, place
from baton.graph.spec.graph import Group
from baton.graph.spec.problems import Problems


def worker_launches(
    site: Site, replicas: Mapping[str, range], running: Sequence[Launch], problems: Problems
) -> list[Launch]:
    """The given replicas of each group, beside the `running` workers, which keep what they have."""
    launches: list[Launch] = []
    for group in (each for each in site.graph.groups if each.name in replicas):
        with problems.noted(f"{group.place}: {group.name}: "):
            launches += _unplaced(site, group, replicas[group.name])
    placements: dict[str, Placement] = {}
    for node in sorted(site.graph.nodes or (None,), key=site.is_here):  # this one knows best
        with problems.noted():
            placements |= _place(site, node, running, launches)
    workers_here = sum(site.shares_machine(each.node) for each in (*running, *launches))
    return [_placed(site, each, placements.get(each.name), workers_here) for each in launches]


def _unplaced(site: Site, group: Group, replicas: range) -> list[Launch]:
    span = group.nodes_per_worker
    if span > 1 and replicas.stop * span > len(group.nodes):
        raise BatonError(f"{replicas.stop} workers of {span} nodes need more under its `nodes`")
    # A group with no replicas is checked too, since `baton scale` may give it some.
    nodes = dict.fromkeys(next(iter(group.nodes_of(n)), None) for n in replicas or (0,))
    plans = {node: plan_group(site, group, node) for node in nodes}
    return [_launch(site, group, n, plans) for n in replicas]


def _launch(site: Site, group: Group, n: int, plans: Mapping[str | None, GroupPlan]) -> Launch:
    nodes = group.nodes_of(n)
    plan = plans[nodes[0] if nodes else None]
    launch = Launch(
        name=f"{group.name}-{n}",
        role=group.role,
        module="worker",
        argv=tuple(flag for flag in plan.argv if not flag.startswith("--migration-limit=")),
        env=plan.environment.values,
        restart=group.restart,
        drain_seconds=plan.worker.settings.drain_seconds,
        heartbeat_seconds=site.graph.heartbeat_seconds,
        start_seconds=site.graph.start_seconds,
        group=group.name,
        nodes=nodes,
        gpus=plan.gpus,
        worker=plan.worker,
        secrets=plan.environment.secrets,
    )
    return under_mpirun(site, group, launch) if len(nodes) > 1 else launch


def _place(
    site: Site, node: str | None, running: Sequence[Launch], new: Sequence[Launch]
) -> dict[str, Placement]:
    """The placements of the workers that start on `node`."""
    gpus = site.gpus(node)
    if gpus is None:
        return {}
    sharers = set(site.gpu_sharers(node))
    there = {each.name: each for each in (*running, *new) if sharers & set(each.nodes or (None,))}
    demands = [_demand(site, each, node, gpus) for each in there.values()]
    try:
        placements = place(demands, gpus)
    except ShortageError as error:
        where = site.graph.place("workers", there[error.name].group, "gpus")
        raise BatonError(f"{where}: too few GPUs on {site.describe(node)}: {error}") from None
    pairs = zip(there.values(), placements, strict=True)
    return {launch.name: placement for launch, placement in pairs if launch.node in sharers}


def _demand(site: Site, launch: Launch, node: str | None, gpus: tuple[str, ...]) -> Demand:
    assert launch.worker
    name, settings, group = launch.name, launch.worker.settings, site.graph.group(launch.group)
    if launch.gpus == 0:
        return Demand(name, 0)
    count = (launch.gpus or 1) // max(len(launch.nodes), 1)
    count = min(count, settings.gpus_per_node or count)
    if len(launch.nodes) > 1:  # TensorRT-LLM numbers the ranks of each node from its first GPU
        return Demand(name, count, gpus[:count], 1.0, required=True)
    if launch.placement:
        return Demand(name, count, launch.placement.gpus, launch.placement.share)
    own = settings.gpu_memory_share if settings.gpu_memory_share < 1 else None
    share = own or (1.0 if group.gpus else None)
    # Where it is about to run, an engine that finds no GPU at all says so itself.
    required = bool(group.gpus) or (count > 1 and not site.runs_here(node))
    if "CUDA_VISIBLE_DEVICES" not in group.env and ":" not in settings.device:
        return Demand(name, count, None, share, required)
    visible = listed_gpus(group.env.get("CUDA_VISIBLE_DEVICES", ",".join(gpus)))
    first = int(settings.device.partition(":")[2] or 0)
    return Demand(name, count, visible[first : first + count], share, required)


def _placed(site: Site, launch: Launch, placement: Placement | None, workers_here: int) -> Launch:
    launch = replace(launch, placement=placement)
    if not (site.hardware and placement and site.is_here(launch.node)) or launch.wrapper:
        return launch
    assert launch.worker
    threads = str(max(1, site.hardware.cores // workers_here))
    argv, env = launch.argv, {"OMP_NUM_THREADS": site.environ.get("OMP_NUM_THREADS") or threads}
    env |= launch.env
    if "CUDA_VISIBLE_DEVICES" not in site.graph.group(launch.group).env:
        # `cuda:N` counts within the outer list.
        if placement.gpus and ":" not in launch.worker.settings.device:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
        elif site.node and site.node.gpus == 0:
            env["CUDA_VISIBLE_DEVICES"] = ""
    if placement.share < 1:
        argv += (f"--gpu-memory-share={placement.share:.4g}",)
    return replace(launch, argv=argv, env=env)
