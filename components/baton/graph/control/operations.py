"""Scales and restarts groups across a graph's nodes. One node's supervisor leads."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from baton.errors import BatonError
from baton.graph.control.nodes import Peer, ask_patiently, current_peers
from baton.graph.control.scale_checks import check_removable, needs_stand_in
from baton.graph.plan.launch_plan import Plan, rescale
from baton.graph.supervisor.readiness import until_routable
from baton.graph.supervisor.service_manager import Crew
from baton.runtime.control import call_worker, control_token
from baton.runtime.lifecycle import in_thread
from baton.runtime.members import Member
from baton.runtime.state import StateDir
from baton.settings.schema.suggestions import suggestion


class Operations:
    def __init__(self, crew: Crew, state_dir: StateDir) -> None:
        self.stand_in: str | None = None
        self._crew = crew
        self._state_dir = state_dir
        self._under_way: str | None = None

    async def scale(self, group: str, replicas: int) -> dict[str, Any]:
        async with self._turn("scale", group) as peers:
            before = _names(self._crew.plan, group)
            after = _names(rescale(self._crew.plan, group, replicas), group)
            removed = [name for name in before if name not in after]
            check_removable(self._crew.plan, _members(peers), removed)
            await self._resize(group, replicas)
            added = [name for name in after if name not in before]
            for member in _members(peers):
                if member.name in after and member.state in ("failed", "stopped"):
                    await self._restart(member)
                    added.append(member.name)
            return {"added": added, "removed": removed}

    async def restart(self, group: str) -> dict[str, Any]:
        async with self._turn("restart", group) as peers:
            names = _names(self._crew.plan, group)
            self._check_reachable(self._crew.plan, names, peers)
            for name in names:
                members = _members(await self._peers())  # a role may have changed meanwhile
                worker = next((member for member in members if member.name == name), None)
                if worker is None:
                    raise BatonError(f"the node of {name} has left")
                if needs_stand_in(self._crew.plan, members, worker):
                    await self._restart_behind_stand_in(worker, group, len(names))
                else:
                    await self._restart(worker)
            return {"restarted": names}

    @contextlib.asynccontextmanager
    async def _turn(self, verb: str, group: str) -> AsyncIterator[list[Peer]]:
        groups = [each.name for each in self._crew.plan.graph.groups]
        if group not in groups:
            raise BatonError(
                f"there is no group of workers {group!r}{suggestion(group, groups)}; "
                f"there are: {', '.join(groups)}"
            )
        if self._under_way:
            raise BatonError(f"`{self._under_way}` is still under way")
        self._under_way = f"baton {verb} {group}"
        try:
            peers = [peer for peer in await self._peers() if peer.answers]
            if not peers or any(not peer.has_started or peer.is_stopping for peer in peers):
                raise BatonError("it is starting or stopping")
            latest = max(peers, key=lambda peer: peer.resizes)
            if latest.resizes > self._crew.resizes:  # this node was cut off at the time
                await self._crew.resize(latest.sizes, latest.resizes, None)
            yield peers
        finally:
            self._under_way = self.stand_in = None

    async def _restart_behind_stand_in(self, worker: Member, group: str, size: int) -> None:
        self.stand_in = f"{group}-{size}"
        try:
            await self._resize(group, size + 1, worker.role)
        except BatonError as error:
            raise BatonError(
                f"{worker.name} is the only {worker.role} worker, so another must stand in for "
                f"it, but {error}"
            ) from None
        try:
            await self._restart(worker)
        except BatonError as error:
            raise BatonError(f"{error}. {group}-{size} goes on serving in its place") from None
        try:
            await self._resize(group, size)
        except BatonError as error:
            raise BatonError(f"{worker.name} has restarted, but {error}") from None

    async def _restart(self, worker: Member) -> None:
        peers = [peer for peer in await self._peers() if peer.node == (worker.node or "")]
        async with self._stopping([worker.name]):
            await self._tell(peers, "replace", {"name": worker.name})
        await self._until_routable()

    async def _resize(self, group: str, replicas: int, role: str | None = None) -> None:
        """A group that cannot grow goes back to the size that it had."""
        plan, peers = self._crew.plan, [peer for peer in await self._peers() if peer.answers]
        before, larger = _names(plan, group), rescale(plan, group, replicas)
        self._check_reachable(plan, before[replicas:], peers)
        self._check_reachable(larger, _names(larger, group)[len(before) :], peers)
        sizes, count = self._crew.sizes, self._crew.resizes

        def change(size: int, step: int) -> dict[str, Any]:
            return {"sizes": sizes | {group: size}, "resizes": count + step, "role": role}

        added = _names(larger, group)[len(before) :]
        try:
            async with self._stopping(before[replicas:]):
                await self._tell(peers, "resize", change(replicas, 1))
            if added:
                await self._until_routable()
        except BatonError:
            if added:
                with contextlib.suppress(BatonError):
                    async with self._stopping(added):
                        await self._tell(peers, "resize", change(len(before), 2))
            raise

    @contextlib.asynccontextmanager
    async def _stopping(self, names: Sequence[str]) -> AsyncIterator[None]:
        """For the block that stops these workers. Raise if a change of role has made one needed.

        Only the workers can tell: a role changes by a call to one, which no supervisor sees.
        """
        asked = []
        try:
            for worker in _members(await self._peers()) if names else ():
                if worker.name in names and worker.state == "ready":
                    asked.append(worker)
                    if problem := await self._prepare_stop(worker, cancel=False):
                        raise BatonError(f"{worker.name} cannot stop: {problem}")
            yield
        except BatonError:
            await asyncio.gather(*(self._prepare_stop(worker, cancel=True) for worker in asked))
            raise

    async def _prepare_stop(self, worker: Member, *, cancel: bool) -> str | None:
        token = control_token(self._state_dir)
        try:
            answer = await in_thread(call_worker, worker, token, "prepare-stop", {"cancel": cancel})
        except BatonError:  # it is no longer ready, so no other worker counts on it
            return None
        return str(answer["problem"]) if answer["problem"] else None

    async def _until_routable(self) -> None:
        await until_routable(self._state_dir, self._crew.plan.graph.start_seconds)

    def _check_reachable(self, plan: Plan, names: Sequence[str], peers: Sequence[Peer]) -> None:
        answering = {peer.node for peer in peers}
        for launch in plan.everywhere:
            if launch.name in names and (launch.node or "") not in answering:
                raise BatonError(
                    f"{launch.name} belongs on the node {launch.node}, which does not answer"
                )

    async def _tell(self, peers: Iterable[Peer], name: str, arguments: dict[str, Any]) -> None:
        calls = (ask_patiently(self._state_dir, peer, name, arguments) for peer in peers)
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            if failure := outcome.get("failure"):
                raise BatonError(failure)

    async def _peers(self) -> list[Peer]:
        return await in_thread(current_peers, self._state_dir)


def _names(plan: Plan, group: str) -> list[str]:
    return [launch.name for launch in plan.everywhere if launch.worker and launch.group == group]


def _members(peers: Iterable[Peer]) -> list[Member]:
    return [member for peer in peers for member in peer.members]
