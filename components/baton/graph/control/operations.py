"""Scales, restarts and changes groups across a graph's nodes. One node's supervisor leads."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from baton.errors import BatonError
from baton.graph.apply.messages import ApplyRequest
from baton.graph.apply.peers import Peers
from baton.graph.apply.rollout import Rollout
from baton.graph.control.nodes import NodeStatus, call_node_while_alive, current_nodes
from baton.graph.control.scale_checks import check_removable, needs_stand_in
from baton.graph.plan.launch_plan import LaunchPlan, rescale
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.readiness import until_routable
from baton.graph.supervisor.service_manager import ServiceManager
from baton.runtime.control import call_worker, control_token
from baton.runtime.lifecycle import in_thread
from baton.runtime.members import Member
from baton.runtime.state import StateDir
from baton.settings.schema.suggestions import suggestion

_STOPPED = "the graph was stopped during the apply"


class Operations:
    def __init__(self, manager: ServiceManager, state_dir: StateDir, console: Console) -> None:
        self.stand_in: str | None = None
        self._manager = manager
        self._state_dir = state_dir
        self._console = console
        self._running_operation: str | None = None
        self._warnings: list[str] = []  # of the running operation
        self._rollouts: dict[str, Rollout] = {}
        self._apply_turn = asyncio.Lock()

    async def scale(self, group: str, replicas: int) -> dict[str, Any]:
        groups = [known.name for known in self._manager.plan.graph.groups]
        _require_known("group of workers", group, groups)
        async with self._exclusive("scale", group) as nodes:
            before = self._manager.plan.worker_names(group)
            after = rescale(self._manager.plan, group, replicas).worker_names(group)
            removed = [name for name in before if name not in after]
            check_removable(self._manager.plan, _members(nodes), removed)
            await self._resize(group, replicas)
            added = [name for name in after if name not in before]
            for member in _members(nodes):
                if member.name in after and member.state in ("failed", "stopped"):
                    await self._restart(member)
                    added.append(member.name)
            return {"added": added, "removed": removed, "warnings": self._warnings}

    async def restart(self, target: str) -> dict[str, Any]:
        async with self._exclusive("restart", target) as nodes:
            plan = self._manager.plan
            targets = restart_targets(plan)
            _require_known("group, worker or frontend", target, list(targets))
            names = targets[target]
            _check_reachable(plan, names, nodes)
            for name in names:
                members = _members(await self._nodes())  # a role may have changed meanwhile
                member = next((member for member in members if member.name == name), None)
                if member is None:
                    raise BatonError(f"the node of {name} has left")
                if member.is_worker and member.group and needs_stand_in(plan, members, member):
                    size = len(plan.worker_names(member.group))
                    await self._restart_behind_stand_in(member, member.group, size)
                else:
                    await self._restart(member)
            return {"restarted": names, "warnings": self._warnings}

    async def apply(self, request: ApplyRequest) -> dict[str, Any]:
        """It goes on if its command is killed, so one that is run again waits for its turn."""
        rollout = self._rollouts[request.id] = Rollout(request, self._console.log)
        if self._apply_turn.locked():
            rollout.say("Waiting for an earlier apply to end.")
        try:
            async with self._apply_turn, self._exclusive("apply", request.revision.path):
                peers = Peers(self._state_dir, await self._nodes())
                await rollout.run(peers, self._manager.plan.graph.start_seconds)
        except BatonError as error:
            failure = _STOPPED if self._manager.is_stopping else str(error)
            if not request.dry_run:
                self._console.error(f"The apply failed: {' '.join(failure.splitlines())}")
            return {"lines": rollout.lines, "failure": failure}
        finally:
            del self._rollouts[request.id]
        return {"lines": rollout.lines}

    def apply_progress(self, request_id: str, interrupts: bool) -> dict[str, Any]:
        rollout = self._rollouts.get(request_id)
        if rollout and interrupts:
            rollout.interrupted.set()
        return {"lines": rollout.lines if rollout else []}

    @contextlib.asynccontextmanager
    async def _exclusive(self, verb: str, target: str) -> AsyncIterator[list[NodeStatus]]:
        if self._running_operation:
            raise BatonError(f"`{self._running_operation}` is still under way")
        self._running_operation = f"baton {verb} {target}"
        self._warnings = []
        try:
            nodes = [node for node in await self._nodes() if node.is_reachable]
            if not nodes or any(not node.has_started or node.is_stopping for node in nodes):
                raise BatonError("it is starting or stopping")
            if verb != "apply":  # which starts from the processes that it finds
                await self._catch_up(nodes)
            yield nodes
        finally:
            self._running_operation = self.stand_in = None

    async def _catch_up(self, nodes: Sequence[NodeStatus]) -> None:
        if any(node.is_mid_apply for node in nodes):
            raise BatonError("a `baton apply` did not finish; run it again first")
        if len({node.applied.number for node in nodes if node.applied}) > 1:
            raise BatonError("a node has missed a `baton apply`; run it again first")
        latest = max(nodes, key=lambda node: node.scale_version)
        if latest.scale_version > self._manager.scale_version:  # this node missed a change
            await self._manager.resize(latest.sizes, latest.scale_version, None)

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

    async def _restart(self, member: Member) -> None:
        nodes = [node for node in await self._nodes() if node.name == (member.node or "")]
        async with self._stopping([member.name] if member.is_worker else []):
            await self._call_all(nodes, "replace", {"name": member.name})
        await self._until_routable()

    async def _resize(self, group: str, replicas: int, role: str | None = None) -> None:
        """A group that cannot grow goes back to the size that it had."""
        plan = self._manager.plan
        nodes = [node for node in await self._nodes() if node.is_reachable]
        resized, before = rescale(plan, group, replicas), plan.worker_names(group)
        removed, added = before[replicas:], resized.worker_names(group)[len(before) :]
        _check_reachable(plan, removed, nodes)
        _check_reachable(resized, added, nodes)
        sizes, version = self._manager.sizes, self._manager.scale_version

        async def resize_all(size: int, version: int) -> None:
            arguments = {"sizes": sizes | {group: size}, "resizes": version, "role": role}
            await self._call_all(nodes, "resize", arguments)

        try:
            async with self._stopping(removed):
                await resize_all(replicas, version + 1)
            if added:
                await self._until_routable()
        except BatonError:
            if added:
                with contextlib.suppress(BatonError):
                    async with self._stopping(added):
                        await resize_all(len(before), version + 2)
            raise

    @contextlib.asynccontextmanager
    async def _stopping(self, names: Sequence[str]) -> AsyncIterator[None]:
        """For the block that stops these workers. Raise if a change of role has made one needed.

        Only the workers can tell: a role changes by a call to one, which no supervisor sees.
        """
        asked = []
        try:
            members = _members(await self._nodes()) if names else []
            for worker in members:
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
        await until_routable(self._state_dir, self._manager.plan.graph.start_seconds)

    async def _call_all(
        self, nodes: Iterable[NodeStatus], name: str, arguments: dict[str, Any]
    ) -> None:
        calls = (call_node_while_alive(self._state_dir, node, name, arguments) for node in nodes)
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            if failure := outcome.get("failure"):
                raise BatonError(failure)
            if (warning := outcome.get("warning")) and warning not in self._warnings:
                self._warnings.append(warning)

    async def _nodes(self) -> list[NodeStatus]:
        return await in_thread(current_nodes, self._state_dir)


def restart_targets(plan: LaunchPlan) -> dict[str, list[str]]:
    """The processes that each name stands for. A group wins over a process with its name."""
    groups = {group.name: plan.worker_names(group.name) for group in plan.graph.groups}
    groups.setdefault("frontend", list(plan.frontends))
    names = [name for members in (*groups.values(), plan.frontends) for name in members]
    return groups | {name: [name] for name in names if name not in groups}


def _require_known(kind: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        raise BatonError(
            f"there is no {kind} {name!r}{suggestion(name, known)}; there are: {', '.join(known)}"
        )


def _check_reachable(plan: LaunchPlan, names: Sequence[str], nodes: Sequence[NodeStatus]) -> None:
    reachable = {node.name for node in nodes}
    for launch in plan.launches:
        if launch.name in names and (launch.node or "") not in reachable:
            raise BatonError(
                f"{launch.name} belongs on the node {launch.node}, which does not answer"
            )


def _members(nodes: Iterable[NodeStatus]) -> list[Member]:
    return [member for node in nodes for member in node.members]
