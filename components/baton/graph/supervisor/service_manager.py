"""The processes of one node, which come and go as groups are scaled and restarted."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace

from msgspec import structs

from baton.errors import BatonError
from baton.graph.control import process_table
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan, rescale
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.service import Service
from baton.runtime.members import Member
from baton.runtime.state import StateDir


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

    def set_sizes(self, sizes: Mapping[str, int], scale_version: int) -> None:
        plan = self.plan
        for group, replicas in sizes.items():
            plan = rescale(plan, group, replicas)
        self.plan, self.sizes, self.scale_version = plan, dict(sizes), scale_version
        self.write_process_table()

    async def resize(self, sizes: Mapping[str, int], scale_version: int, role: str | None) -> None:
        self._refuse_if_stopping()
        before = [launch.name for launch in self.plan.local_launches]
        self.set_sizes(sizes, scale_version)
        kept = {launch.name for launch in self.plan.local_launches}
        await asyncio.gather(
            *(self._remove(name) for name in before if name not in kept),
            *map(_until_serving, self.start(role)),
        )

    async def restart(self, name: str) -> None:
        self._refuse_if_stopping()
        if (old := self.services.get(name)) is None:
            raise BatonError(f"there is no worker {name!r} here")
        self._console.log(f"Restarting {name}")
        # The supervisor watches a frontend's service, and ends the graph when the last one ends.
        if old.role == "frontend" and old.state not in ("failed", "stopped"):
            await old.restart()
            return
        await old.stop()
        self._refuse_if_stopping()
        await _until_serving(self._start(replace(old.launch, role=old.role)))

    def abort_registered(self) -> None:
        """After etcd lost its data. Dynamo would take half a minute to notice that by itself."""
        self._console.log("etcd has begun afresh, so the workers and frontends must too")
        for service in self.services.values():
            if service.launch.worker or service.role == "frontend":
                service.abort()

    def _start(self, launch: Launch) -> Service:
        service = self.services[launch.name] = Service(launch, *self._shared, self._before_start)
        self.write_process_table()
        return service

    async def _remove(self, name: str) -> None:
        self._console.log(f"Removing {name}")
        await self.services[name].stop()
        del self.services[name]
        self.write_process_table()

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
        rows |= {
            name: structs.replace(service.member, model=service.launch.model)
            for name, service in self.services.items()
        }
        problem = None
        try:
            process_table.write_process_table(self._state_dir, list(rows.values()))
        except (OSError, BatonError) as error:
            problem = str(error)
        if problem and not self._table_problem:
            self._console.log(f"`baton ps` may be out of date until this is mended: {problem}")
        self._table_problem = problem


async def _until_serving(service: Service) -> None:
    await service.until_ready()
    service.may_restart = True
