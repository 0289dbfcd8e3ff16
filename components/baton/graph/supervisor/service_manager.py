"""The processes of one node, which come and go as groups are scaled, restarted and changed."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import msgspec

from baton.errors import BatonError
from baton.graph.apply.messages import Replica
from baton.graph.apply.replicas import MODEL_FILES, describe
from baton.graph.control import process_table
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan, with_sizes
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.service import Service
from baton.runtime.members import Member
from baton.runtime.state import StateDir

# New requests wait at the gateway while a frontend drains, and by default for only 10 s.
_RELOAD_DRAIN_SECONDS = 4


class ServiceManager:
    def __init__(
        self,
        plan: LaunchPlan,
        environ: Mapping[str, str],
        state_dir: StateDir,
        console: Console,
        before_start: Callable[[], Awaitable[None]],
    ) -> None:
        self.plan = plan
        self.services: dict[str, Service] = {}
        self.sizes: dict[str, int] = {}
        self.scale_version = 0
        self.is_stopping = False
        self._shared = (environ, state_dir, console, self.write_process_table)
        self._state_dir = state_dir
        self._console = console
        self._before_start = before_start
        self._table_problem: str | None = None
        self._as_started: dict[str, Replica] = {}

    def start_servers(self, launches: Iterable[Launch]) -> None:
        for launch in launches:
            self.services[launch.name] = Service(launch, *self._shared)
        self.write_process_table()

    def start(self, role: str | None = None) -> list[Service]:
        """Start the plan's launches that have no service yet, in `role` if one is given."""
        missing = [
            launch for launch in self.plan.local_launches if launch.name not in self.services
        ]
        return [self._start(replace(launch, role=role or launch.role)) for launch in missing]

    def set_plan(self, plan: LaunchPlan, sizes: Mapping[str, int], scale_version: int) -> None:
        """`sizes` are those of the groups that were scaled, which `plan` has already."""
        self.plan, self.sizes, self.scale_version = plan, dict(sizes), scale_version
        self.write_process_table()

    async def resize(
        self, sizes: Mapping[str, int], scale_version: int, role: str | None
    ) -> str | None:
        """Return a warning, if there is one."""
        self._refuse_if_stopping()
        before = [launch.name for launch in self.plan.local_launches]
        resized = with_sizes(self.plan, sizes)
        warning = self._warn_of_other_weights(
            launch for launch in resized.local_launches if launch.name not in before
        )
        self.set_plan(resized, sizes, scale_version)
        kept = {launch.name for launch in self.plan.local_launches}
        await asyncio.gather(
            *(self._remove(name) for name in before if name not in kept),
            *map(_until_serving, self.start(role)),
        )
        return warning

    async def restart(self, name: str) -> str | None:
        """Return a warning, if there is one."""
        self._refuse_if_stopping()
        if (old := self.services.get(name)) is None:
            raise BatonError(f"there is no worker {name!r} here")
        warning = self._warn_of_other_weights([old.launch])
        self._console.log(f"Restarting {name}")
        # The supervisor watches a frontend's service, and ends the graph when the last one ends.
        if old.role == "frontend" and old.state not in ("failed", "stopped"):
            await old.restart()
        else:
            await old.stop()
            self._refuse_if_stopping()
            await _until_serving(self._start(replace(old.launch, role=old.role)))
        return warning

    def replicas(self, is_wanted: Callable[[Launch], bool]) -> list[Replica]:
        return [
            msgspec.structs.replace(
                self._as_started[name],
                role=service.role,
                is_serving=service.state in ("ready", "unlisted"),
                has_ended=service.state in ("failed", "stopped"),
            )
            for name, service in self.services.items()
            if is_wanted(service.launch)
        ]

    async def add(self, launches: Sequence[Launch], replicas: Mapping[str, Replica]) -> None:
        """The launches may be of any node. Return once those of this one serve.

        An undo may name a process whose stop never came, or one that was not serving before.
        """
        self._refuse_if_stopping()
        known = {launch.name for launch in self.plan.launches}
        new = [launch for launch in launches if launch.name not in known]
        self.plan = replace(self.plan, launches=(*self.plan.launches, *new))
        awaited = []
        for launch in (launch for launch in new if launch.node == self.plan.node_name):
            service = self._start(replace(launch, role=replicas[launch.name].role))
            if replicas[launch.name].is_serving:
                awaited.append(service)
            else:
                service.may_restart = True
        await asyncio.gather(*map(_until_serving, awaited))

    async def remove(self, name: str, drain_seconds: float) -> None:
        if name in self.services:
            await self._remove(name, drain_seconds)
        left = tuple(launch for launch in self.plan.launches if launch.name != name)
        self.plan = replace(self.plan, launches=left)
        self.write_process_table()

    async def reload_frontend(self, name: str, source: LaunchPlan) -> None:
        """Give a frontend, on whichever node, the settings that it has in `source`."""
        self._refuse_if_stopping()
        launch = next(launch for launch in source.launches if launch.name == name)
        if service := self.services.get(name):
            described = describe(source, launch)
            if service.state in ("failed", "stopped"):
                await _until_serving(self._start(launch))
            elif service.launch != launch or self._as_started[name] != described:
                has_gateway = self.plan.graph.has_open_gateways
                await service.relaunch(launch, _RELOAD_DRAIN_SECONDS if has_gateway else math.inf)
            self._as_started[name] = described
        launches = tuple(launch if old.name == name else old for old in self.plan.launches)
        frontends = self.plan.frontends | {name: source.frontends[name]}
        self.plan = replace(self.plan, launches=launches, frontends=frontends)

    def adopt(self, plan: LaunchPlan, scale_version: int) -> None:
        """Take the plan that the running processes now match. They keep their GPUs."""
        self._refuse_if_stopping()
        running = {launch.name: launch for launch in self.plan.launches}
        launches = []
        for planned in plan.launches:
            if service := self.services.get(planned.name):
                service.launch = _supervised_as(planned, service.launch)
                planned = _supervised_as(planned, running[planned.name])
            launches.append(planned)
        self.set_plan(replace(plan, launches=tuple(launches)), {}, scale_version)
        for service in self.start():  # only a balancer can be missing
            service.may_restart = True

    def abort_registered(self) -> None:
        """After etcd lost its data. Dynamo would take half a minute to notice that by itself."""
        self._console.log("etcd has begun afresh, so the workers and frontends must too")
        for service in self.services.values():
            if service.launch.worker or service.role == "frontend":
                service.abort()

    def _start(self, launch: Launch) -> Service:
        self._as_started[launch.name] = describe(self.plan, launch)
        service = self.services[launch.name] = Service(launch, *self._shared, self._before_start)
        self.write_process_table()
        return service

    async def _remove(self, name: str, drain_seconds: float = 0) -> None:
        self._console.log(f"Removing {name}")
        await self.services[name].stop(drain_seconds)
        self.services.pop(name, None)  # an apply that was run again may be removing it too
        self._as_started.pop(name, None)
        self.write_process_table()

    def _warn_of_other_weights(self, starting: Iterable[Launch]) -> str | None:
        """In the running workers' namespace, an answer could move between old and new weights."""
        models = {launch.model for launch in starting if launch.worker}
        for name, service in self.services.items():
            if service.launch.model in models and service.state in ("ready", "unlisted"):
                then, now = self._as_started[name], describe(self.plan, service.launch)
                if any(then.traits[key] != now.traits[key] for key in ("model", MODEL_FILES)):
                    warning = (
                        f"the files of the model {now.model} have changed, so an answer may mix "
                        "old and new weights while both serve; `baton apply` keeps them apart"
                    )
                    self._console.warn(warning)
                    return warning
        return None

    def _refuse_if_stopping(self) -> None:
        if self.is_stopping:
            raise BatonError("it is stopping")

    def write_process_table(self) -> None:
        """Supervision matters more than the file, so a failure is only logged."""
        rows = {
            launch.name: Member(
                launch.name,
                launch.role,
                None,
                "starting",
                group=launch.group,
                node=launch.node,
                model=launch.model,
            )
            for launch in self.plan.local_launches
        }
        rows |= {name: service.member for name, service in self.services.items()}
        problem = None
        try:
            process_table.write_process_table(self._state_dir, list(rows.values()))
        except (OSError, BatonError) as error:
            problem = str(error)
        if problem and not self._table_problem:
            self._console.log(f"`baton ps` may be out of date until this is mended: {problem}")
        self._table_problem = problem


def _supervised_as(planned: Launch, running: Launch) -> Launch:
    return replace(
        running,
        restart=planned.restart,
        heartbeat_seconds=planned.heartbeat_seconds,
        start_seconds=planned.start_seconds,
    )


async def _until_serving(service: Service) -> None:
    await service.until_ready()
    service.may_restart = True
