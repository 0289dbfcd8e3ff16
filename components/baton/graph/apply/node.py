"""One node's part of an apply. Every node gets each call, so that all know the same processes."""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import yaml

from baton.errors import BatonError
from baton.graph.apply.fixed import keys_that_need_a_restart
from baton.graph.apply.messages import Applied, Replica, Revision, Survey, secret_digest, slot_of
from baton.graph.apply.relative_paths import check_same_files
from baton.graph.apply.replicas import describe
from baton.graph.control.nodes import NodeStatus
from baton.graph.logs.writer import write_groups
from baton.graph.plan.compatibility import check_compatible
from baton.graph.plan.context import PlanContext
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan, make_plan, with_sizes
from baton.graph.plan.model_check import check_models, download_models
from baton.graph.plan.namespaces import new_suffix
from baton.graph.plan.open_gateways import with_open_gateways
from baton.graph.plan.placement import Placement
from baton.graph.plan.secret_scope import needed_secrets
from baton.graph.plan.served_models import check_suffixes_served
from baton.graph.spec.graph import Graph
from baton.graph.spec.loader import parse_graph
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.service_manager import ServiceManager
from baton.runtime.control import call_worker, control_token
from baton.runtime.lifecycle import in_thread
from baton.runtime.members import Member, live_members
from baton.runtime.state import StateDir

# The last workers of their weights have none to which their requests could move.
LAST_DRAIN_SECONDS = 600

_CHANGEABLE_ROLES = ("frontend", "balancer")


class NodeApply:
    def __init__(self, manager: ServiceManager, state_dir: StateDir, console: Console) -> None:
        self._manager = manager
        self._state_dir = state_dir
        self._console = console
        self._surveyed: LaunchPlan | None = None
        self._before = manager.plan  # as of the survey, for a step that is undone
        self._digest = _digest(manager.plan.graph)
        self._number = 0
        self._is_unfinished = False

    @property
    def _wanted(self) -> LaunchPlan:
        if self._surveyed is None:
            raise BatonError("this node has restarted during the apply")
        return self._surveyed

    @property
    def applied(self) -> Applied:
        workers = [launch.name for launch in self._manager.plan.launches if launch.worker]
        names = {slot_of(name): name for name in workers if slot_of(name) != name}
        suffixes = self._manager.plan.suffixes
        return Applied(self._digest, self._number, suffixes, names, self._is_unfinished)

    def join(self, latest: NodeStatus) -> None:
        """Plan as the nodes that run already have, whose graph may have been scaled or changed."""
        manager, applied, plan = self._manager, latest.applied, self._manager.plan
        if applied is None or not (applied.number or applied.is_unfinished):
            manager.set_plan(with_sizes(plan, latest.sizes), latest.sizes, latest.scale_version)
            return
        suffixes, names, sizes = applied.suffixes, applied.names, latest.sizes
        self._number, self._is_unfinished = applied.number, applied.is_unfinished
        if self._digest != applied.digest:
            self._console.log(
                "This node's graph is not the one that was last applied, so its workers are kept "
                "apart from the others; `baton apply` makes them agree"
            )
            suffixes = {model: f"{new_suffix(model)}-{self._digest[:6]}" for model in plan.suffixes}
            workers = (launch.name for launch in plan.launches if launch.worker)
            names, sizes = {name: f"{name}.{applied.number + 1}" for name in workers}, {}
            self._is_unfinished = True
        plan = with_sizes(self._plan(plan.graph, plan.context.model, suffixes), sizes)
        manager.set_plan(_renamed(plan, names), sizes, latest.scale_version)

    async def survey(self, revision: Revision, suffixes: Mapping[str, str]) -> Survey:
        self._before = self._manager.plan
        self._surveyed = wanted = await in_thread(self._read, revision, suffixes)
        launches = [each for each in wanted.local_launches if _is_changeable(each)]
        return Survey(
            running=self._manager.replicas(_is_changeable),
            wanted=[await in_thread(describe, wanted, launch) for launch in launches],
            suffixes=wanted.suffixes,
            nodes=sorted({node for launch in wanted.launches for node in launch.nodes}),
            in_place=list(_in_place_changes(self._before.graph, wanted.graph)),
        )

    async def prepare(self, slots: Sequence[str], dry_run: bool) -> None:
        """Refuse what a start would, before any worker stops."""
        new = tuple(launch for launch in self._wanted.local_launches if launch.name in slots)
        plan = dataclasses.replace(self._wanted, launches=new)
        await in_thread(lambda: check_models(plan, online=True, for_this_machine=True))
        if not dry_run:
            await in_thread(download_models, plan.workers)

    async def start(self, replicas: Sequence[Replica], is_undo: bool) -> None:
        source = self._before if is_undo else self._wanted
        planned = {launch.name: launch for launch in source.launches}
        launches = [
            planned[each.name] if is_undo else _as_placed(planned[each.slot], each)
            for each in replicas
        ]
        self._is_unfinished = True
        write_groups(self._state_dir, launches, adding=True)
        await self._manager.add(launches, {replica.name: replica for replica in replicas})

    async def stop(self, names: Sequence[str], last: Sequence[str]) -> None:
        """`last` are those among them whose requests no other worker could take over."""
        self._is_unfinished = True
        await asyncio.gather(*(self._stop(name, name in last) for name in names))

    async def reload(self, name: str, is_undo: bool) -> None:
        self._is_unfinished = True
        await self._manager.reload_frontend(name, self._before if is_undo else self._wanted)

    def commit(self, names: Mapping[str, str], number: int, scale_version: int) -> None:
        wanted = self._wanted
        self._manager.adopt(_renamed(wanted, names), scale_version)
        self._digest, self._number, self._is_unfinished = _digest(wanted.graph), number, False

    def mark_undone(self) -> None:
        """`baton scale` counts on the order of a group's workers, which starting again upsets."""
        self._manager.plan = self._before
        self._is_unfinished = False

    async def _stop(self, name: str, is_last: bool) -> None:
        service, seconds = self._manager.services.get(name), 0.0
        if service and is_last:
            seconds = max(LAST_DRAIN_SECONDS, service.launch.drain_seconds)
            with contextlib.suppress(BatonError, OSError):  # one that is not ready has no requests
                await in_thread(self._extend_drain, service.member, seconds)
        await self._manager.remove(name, seconds)

    def _extend_drain(self, worker: Member, seconds: float) -> None:
        for member in live_members(self._state_dir):
            if member.pid == worker.pid:
                call_worker(
                    member, control_token(self._state_dir), "drain-time", {"seconds": seconds}
                )

    def _read(self, revision: Revision, suffixes: Mapping[str, str]) -> LaunchPlan:
        running = self._before
        # Empty values stand in for other nodes' secrets, since an unset variable may be an error.
        environ = dict.fromkeys(revision.secret_digests, "") | dict(running.context.environ)
        environ |= running.graph.secret_values | revision.secrets
        graph = parse_graph(revision.text, Path(revision.path), environ)
        if graph.nodes.keys() != running.graph.nodes.keys():
            raise BatonError(_needs_restart(["nodes"]))
        self._check_secrets(dataclasses.replace(running.context, graph=graph), revision)
        graph = dataclasses.replace(graph, name=running.name)
        wanted = self._plan(graph, revision.model, suffixes)
        if keys := keys_that_need_a_restart(running, wanted):
            raise BatonError(_needs_restart(keys))
        if revision.folder:
            check_same_files(wanted, revision.folder)
        check_compatible(wanted)
        check_suffixes_served(wanted)
        return wanted

    def _plan(self, graph: Graph, model: str | None, suffixes: Mapping[str, str]) -> LaunchPlan:
        running, context = self._manager.plan, self._manager.plan.context
        plan = make_plan(
            graph,
            context.hardware,
            context.environ,
            model=model,
            node=context.node_name,
            suffixes=suffixes,
        )
        inner_ports = {
            name: settings.inner_port
            for name, settings in running.frontends.items()
            if settings.inner_port and name in plan.frontends
        }
        return with_open_gateways(plan, inner_ports)

    def _check_secrets(self, context: PlanContext, revision: Revision) -> None:
        token = control_token(self._state_dir)
        for secret in needed_secrets(context, context.node.name) if context.node else ():
            digest = revision.secret_digests.get(secret.variable)
            if digest not in (None, secret_digest(token, secret.value or "")):
                raise BatonError(
                    f"the node {context.node_name} did not start with this value of the secret "
                    f"{secret.variable}, and secrets do not travel between nodes unencrypted, so "
                    "this needs a full restart, with `baton down` and `baton up`"
                )


def _needs_restart(keys: Sequence[str]) -> str:
    advice = (
        "; a group's own `env` can change" if any(key.startswith("env.") for key in keys) else ""
    )
    return (
        f"a change of {', '.join(f'`{key}`' for key in keys)} needs a full restart, with "
        f"`baton down` and `baton up`{advice}"
    )


def _is_changeable(launch: Launch) -> bool:
    return launch.worker is not None or launch.role in _CHANGEABLE_ROLES


def _in_place_changes(before: Graph, after: Graph) -> Iterator[str]:
    for key in ("heartbeat_seconds", "start_seconds"):
        if (old := getattr(before, key)) != (new := getattr(after, key)):
            yield f"set {key.replace('_', '-')} {old:g} -> {new:g}"
    policies = {group.name: group.restart for group in before.groups}
    for group in after.groups:
        if policies.get(group.name, group.restart) != group.restart:
            yield f"set restart of {group.name} {policies[group.name]} -> {group.restart}"


def _as_placed(launch: Launch, replica: Replica) -> Launch:
    """Under its name, and on the GPUs that are free for it."""
    launch = dataclasses.replace(launch, name=replica.name)
    if not launch.gpu_choices:
        return launch
    env = launch.env | {"CUDA_VISIBLE_DEVICES": ",".join(replica.gpus)}
    return dataclasses.replace(
        launch, env=env, placement=Placement(replica.gpus, replica.gpu_share)
    )


def _renamed(plan: LaunchPlan, names: Mapping[str, str]) -> LaunchPlan:
    launches = (
        dataclasses.replace(launch, name=names.get(launch.name, launch.name))
        for launch in plan.launches
    )
    return dataclasses.replace(plan, launches=tuple(launches))


def _digest(graph: Graph) -> str:
    """Without the name, which by default is that of each node's own copy of the file."""
    document = yaml.load(graph.text, yaml.BaseLoader) | {"name": ""}
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
