"""Leads one apply: takes the steps of its proposal, and undoes them if one fails."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence

from baton.errors import BatonError
from baton.graph.apply.messages import ApplyRequest, Replica
from baton.graph.apply.peers import Peers
from baton.graph.apply.proposal import Proposal, listed, propose
from baton.graph.apply.schedule import Step, answers_in
from baton.graph.supervisor.readiness import until_routable
from baton.graph.supervisor.shutdown import STOP_ORDER
from baton.runtime.lifecycle import first_of

_Action = Callable[[], Awaitable[object]]
_MAX_PROPOSALS = 3
_UNFINISHED = "The apply is unfinished; run `baton apply` again, with the old file or the new."


class Rollout:
    _peers: Peers
    _start_seconds: float

    def __init__(self, request: ApplyRequest, log: Callable[[str], None]) -> None:
        self.lines: list[str] = []  # for the command to print
        self.interrupted = asyncio.Event()
        self._request = request
        self._log = log
        self._workers: list[Replica] = []  # that run now
        self._undo: list[_Action] = []

    def say(self, line: str) -> None:
        self.lines.append(line)
        if not self._request.dry_run:
            self._log(line)

    async def run(self, peers: Peers, start_seconds: float) -> None:
        self._peers, self._start_seconds = peers, start_seconds
        try:
            proposal = await self._prepare()
        except BatonError as error:
            raise BatonError(f"{error}\nNothing was changed.") from None
        if self._request.dry_run:
            return
        self._workers = [each for each in proposal.running if each.is_worker]
        # Once every new worker serves, there is no reason left to go back.
        steps = list(proposal.steps)
        leaving = steps.pop().workers if steps and steps[-1].action == "stop" else []
        try:
            await self._unless_interrupted(lambda: self._advance(proposal, steps))
        except BatonError as error:
            raise BatonError(f"{error}\n{await self._roll_back()}") from None
        try:
            await self._stop(leaving)
            version = max(node.scale_version for node in peers.nodes) + 1
            await peers.call(
                "commit", names=proposal.names, number=proposal.number, scale_version=version
            )
        except BatonError as error:
            raise BatonError(f"{error}\n{_UNFINISHED}") from None
        if proposal.changes:
            self.say("The graph matches the file.")

    async def _prepare(self) -> Proposal:
        """A download takes minutes, in which roles change, and may bring a model's newer commit."""
        proposal = await propose(self._peers, self._request.revision)
        for _ in range(_MAX_PROPOSALS):
            await self._check(proposal)
            if self._request.dry_run or not proposal.steps:
                return proposal
            checked, proposal = proposal, await propose(self._peers, self._request.revision)
            if proposal.changes == checked.changes:
                return proposal
            self.say("Meanwhile, the workers or their files have changed.")
        raise BatonError("the workers or their files keep changing; apply once they have settled")

    async def _check(self, proposal: Proposal) -> None:
        for line in proposal.lines():
            self.say(line)
        new = [
            each.slot for step in proposal.steps if step.action == "start" for each in step.workers
        ]
        await self._unless_interrupted(
            lambda: self._peers.call("prepare", slots=new, dry_run=self._request.dry_run)
        )

    async def _advance(self, proposal: Proposal, steps: Sequence[Step]) -> None:
        """The balancer pauses, since the steps count on the workers' roles."""
        for each in proposal.running:
            if each.role == "balancer" and (proposal.steps or each.name in proposal.restarted):
                self._undo.append(
                    functools.partial(self._peers.call, "start", replicas=[each], is_undo=True)
                )
                await _to_its_end(self._peers.call("stop", names=[each.name], last=[]))
            elif each.role == "frontend" and each.name in proposal.restarted:
                self._undo.append(functools.partial(self._reload, each.name, is_undo=True))
                await self._reload(each.name, is_undo=False)
        for step in steps:
            if step.action == "start":
                self._undo.append(functools.partial(self._stop, step.workers))
                await self._start(step.workers, is_undo=False)
            else:
                self._undo.append(functools.partial(self._start, step.workers, is_undo=True))
                await _to_its_end(self._stop(step.workers))

    async def _roll_back(self) -> str:
        """Return what state the graph is in."""
        try:
            for action in reversed(self._undo):
                await action()
            if not any(node.is_mid_apply for node in self._peers.nodes):
                await self._peers.call("undone")
        except BatonError as error:
            return f"Going back failed too: {error}\n{_UNFINISHED}"
        return "The graph serves as it did before."

    async def _start(self, workers: Sequence[Replica], *, is_undo: bool) -> None:
        self.say(f"Starting {listed(workers)}{' again' if is_undo else ''}")
        await self._peers.call("start", replicas=workers, is_undo=is_undo)
        await until_routable(self._peers.state_dir, self._start_seconds)
        self._workers += workers

    async def _stop(self, workers: Sequence[Replica]) -> None:
        if workers:
            self.say(f"Draining {listed(workers)}")
        leaving = {each.name for each in workers}
        self._workers = [each for each in self._workers if each.name not in leaving]
        for roles in STOP_ORDER:
            if stage := [each for each in workers if each.role in roles]:
                last = [each.name for each in stage if not answers_in(each, self._workers)]
                await self._peers.call("stop", names=[each.name for each in stage], last=last)

    async def _reload(self, name: str, *, is_undo: bool) -> None:
        self.say(f"Restarting {name}{' as it was' if is_undo else ''}")
        await _to_its_end(self._peers.call("reload", name=name, is_undo=is_undo))
        await until_routable(self._peers.state_dir, self._start_seconds)

    async def _unless_interrupted(self, work: _Action) -> None:
        if not self.interrupted.is_set():
            task = asyncio.ensure_future(work())
            await first_of(task, self.interrupted.wait())
            if not task.cancelled():
                task.result()
                return
        raise BatonError("the apply was interrupted")


async def _to_its_end(work: Awaitable[object]) -> None:
    """For a step that cannot be undone while it is under way."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
