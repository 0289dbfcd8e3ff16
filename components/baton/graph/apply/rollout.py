"""Leads one apply: asks every node what would change, takes the steps, and undoes a failure."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from baton.errors import BatonError
from baton.graph.apply.changes import Changes, clashes, compare, differences, in_words
from baton.graph.apply.messages import ApplyRequest, Replica, Survey
from baton.graph.apply.schedule import Step, answers_in, fit
from baton.graph.control.nodes import NodeStatus, call_node_while_alive
from baton.graph.plan.namespaces import new_suffix
from baton.graph.supervisor.readiness import until_routable
from baton.graph.supervisor.shutdown import STOP_ORDER
from baton.runtime.lifecycle import first_of
from baton.runtime.state import StateDir

_Action = Callable[[], Awaitable[None]]
_AGAIN = "run `baton apply` again, with either file"


class Rollout:
    def __init__(
        self, request: ApplyRequest, state_dir: StateDir, log: Callable[[str], None]
    ) -> None:
        self.lines: list[str] = []  # for the command to print
        self.interrupted = asyncio.Event()
        self._request = request
        self._state_dir = state_dir
        self._log = log
        self._nodes: Sequence[NodeStatus] = ()
        self._start_seconds = 0.0
        self._workers: list[Replica] = []  # that run now
        self._undo: list[_Action] = []

    def say(self, line: str) -> None:
        self.lines.append(line)
        if not self._request.dry_run:
            self._log(line)

    async def run(self, nodes: Sequence[NodeStatus], start_seconds: float) -> None:
        self._nodes, self._start_seconds = nodes, start_seconds
        try:
            _check_answering(nodes)
            survey = await self._survey()
            wanted = [each for each in survey.wanted if each.is_worker]
            is_balanced = any(each.role == "balancer" for each in survey.wanted)
            changes, steps = fit(compare(self._workers, wanted, is_balanced), wanted)
            others = _other_changes(survey)
            lines = [*others.values(), *survey.in_place, *in_words(changes)]
            number = self._last_number() + bool(lines)
            names = _names(changes, number)
            steps = [_named(step, names) if step.action == "start" else step for step in steps]
            self._announce(lines, steps)
            arguments = {
                "slots": [each.slot for each in changes.new],
                "dry_run": self._request.dry_run,
            }
            await self._unless_interrupted(lambda: self._call_all("apply-prepare", arguments))
        except BatonError as error:
            raise BatonError(f"{error}\nNothing was changed.") from None
        if self._request.dry_run:
            return
        last = steps.pop() if steps and steps[-1].action == "stop" else None
        try:
            await self._unless_interrupted(lambda: self._advance(survey, others, steps, last))
        except BatonError as error:
            raise BatonError(f"{error}\n{await self._roll_back()}") from None
        try:
            if last:
                await self._stop(last.workers)
            version = max(node.scale_version for node in nodes) + 1
            await self._call_all(
                "apply-commit", {"names": names, "number": number, "scale_version": version}
            )
        except BatonError as error:
            raise BatonError(f"{error}\nThe apply is unfinished; {_AGAIN}.") from None
        if lines:
            self.say("The graph matches the file.")

    async def _survey(self) -> Survey:
        """A model keeps its namespace, unless its old and new workers could not share it."""
        latest = max(self._nodes, key=lambda node: node.scale_version)
        suffixes = dict(latest.applied.suffixes) if latest.applied else {}
        survey = await self._ask(suffixes)
        self._workers = running = [each for each in survey.running if each.is_worker]
        # After an apply that did not finish, a model's workers may be in several namespaces.
        choices: dict[str, list[str]] = {}
        for model, suffix in dict.fromkeys((each.model, each.suffix) for each in running):
            choices.setdefault(model, []).append(suffix)
        for model, own in choices.items():
            own.append(f"{new_suffix(model)}-{self._last_number() + 1}")
        while True:
            chosen = suffixes | {model: own[0] for model, own in choices.items()}
            if chosen != suffixes:
                survey, suffixes = await self._ask(chosen), chosen
            found = clashes(running, [each for each in survey.wanted if each.is_worker])
            if not found:
                break
            for model, trait in found.items():
                del choices[model][0]
                if not choices[model]:
                    raise BatonError(
                        f"old and new workers of {model} differ in {trait}, so they cannot share "
                        "the namespace that the file names for them; give them another as well"
                    )
        if any(survey.suffixes.values()) and not survey.serves_suffixes:
            raise BatonError(
                "the new workers need a namespace of their own, which the frontend would not "
                "serve; set `namespace-prefix` under `frontend` to the graph's namespace"
            )
        return survey

    async def _ask(self, suffixes: dict[str, str]) -> Survey:
        arguments = {"revision": self._request.revision, "suffixes": suffixes}
        answers = await self._call_all("apply-survey", arguments)
        surveys = [msgspec.convert(answer, Survey) for answer in answers]
        if absent := sorted(set(surveys[0].nodes) - {node.name for node in self._nodes}):
            raise BatonError(
                f"the file has processes on the node {absent[0]}, which is not running"
            )
        return replace(
            surveys[0],
            running=[each for survey in surveys for each in survey.running],
            wanted=[each for survey in surveys for each in survey.wanted],
        )

    def _last_number(self) -> int:
        in_names = (int(each.name.partition(".")[2] or 0) for each in self._workers)
        return max((*in_names, *(node.applied.number for node in self._nodes if node.applied)))

    def _announce(self, lines: Sequence[str], steps: Sequence[Step]) -> None:
        self.say("Changes:" if lines else "The graph already matches the file.")
        for line in lines:
            self.say(f"  {line}")
        if any(step.action == "stop" for step in steps[:-1]):
            self.say("There is no room for all old and new workers at once, so they go in turns:")
            for step in steps:
                self.say(f"  {step.action} {_listed(step.workers)}")

    async def _advance(
        self, survey: Survey, others: dict[str, str], steps: Sequence[Step], last: Step | None
    ) -> None:
        """All that can be undone. The balancer pauses, since the steps count on workers' roles."""
        balancers = [each for each in survey.running if each.role == "balancer"]
        if balancers and (steps or last or "balancer" in others):
            self._undo.append(lambda: self._call_start(balancers, is_undo=True))
            await self._call_all("apply-stop", {"names": ["balancer"], "last": []})
        for each in survey.running:
            if each.role == "frontend" and each.name in others:
                self._undo.append(functools.partial(self._reload, each.name, is_undo=True))
                await self._reload(each.name, is_undo=False)
        for step in steps:
            if step.action == "start":
                self._undo.append(functools.partial(self._stop, step.workers))
                await self._start(step.workers, is_undo=False)
            else:
                serving = [each for each in step.workers if each.is_serving]
                self._undo.append(functools.partial(self._start, serving, is_undo=True))
                await _to_its_end(self._stop(step.workers))

    async def _roll_back(self) -> str:
        """Return what state the graph is in."""
        try:
            for action in reversed(self._undo):
                await action()
            if not any(node.is_mid_apply for node in self._nodes):
                await self._call_all("apply-undone", {})
        except BatonError as error:
            return f"Going back failed too: {error}\nThe apply is unfinished; {_AGAIN}."
        return "The graph serves as it did before."

    async def _start(self, workers: Sequence[Replica], *, is_undo: bool) -> None:
        if workers:
            self.say(f"Starting {_listed(workers)}{' again' if is_undo else ''}")
            await self._call_start(workers, is_undo=is_undo)
            await until_routable(self._state_dir, self._start_seconds)
            self._workers += workers

    async def _call_start(self, replicas: Sequence[Replica], *, is_undo: bool) -> None:
        brief = [replace(each, traits={}) for each in replicas]
        await self._call_all("apply-start", {"replicas": brief, "is_undo": is_undo})

    async def _stop(self, workers: Sequence[Replica]) -> None:
        self.say(f"Draining {_listed(workers)}")
        leaving = {each.name for each in workers}
        self._workers = [each for each in self._workers if each.name not in leaving]
        for roles in STOP_ORDER:
            if stage := [each for each in workers if each.role in roles]:
                last = [each.name for each in stage if not answers_in(each, self._workers)]
                names = [each.name for each in stage]
                await self._call_all("apply-stop", {"names": names, "last": last})

    async def _reload(self, name: str, *, is_undo: bool) -> None:
        self.say(f"Restarting {name}{' as it was' if is_undo else ''}")
        await _to_its_end(self._call_all("apply-reload", {"name": name, "is_undo": is_undo}))
        await until_routable(self._state_dir, self._start_seconds)

    async def _unless_interrupted(self, work: Callable[[], Awaitable[object]]) -> None:
        if not self.interrupted.is_set():
            task = asyncio.ensure_future(work())
            await first_of(task, self.interrupted.wait())
            if not task.cancelled():
                task.result()
                return
        raise BatonError("the apply was interrupted")

    async def _call_all(self, name: str, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        """It raises at the first failure, so that no worker loads for minutes in vain."""

        async def call(node: NodeStatus) -> dict[str, Any]:
            body = msgspec.to_builtins(arguments)
            answer = await call_node_while_alive(self._state_dir, node, name, body)
            if failure := answer.get("failure"):
                raise BatonError(failure)
            return answer

        calls = [asyncio.ensure_future(call(node)) for node in self._nodes]
        try:
            return await asyncio.gather(*calls)
        finally:
            for each in calls:
                each.cancel()


def _check_answering(nodes: Sequence[NodeStatus]) -> None:
    for node in nodes:
        if not node.is_reachable:
            raise BatonError(f"{node.title} does not answer, and may still run the old workers")
        if node.applied is None:
            raise BatonError(f"{node.title} runs a release of Baton that has no `baton apply`")


async def _to_its_end(work: Awaitable[object]) -> None:
    """For a step that cannot be undone while it is under way."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise


def _other_changes(survey: Survey) -> dict[str, str]:
    """Those of the frontends and the balancer, in words and by name."""
    before, after = (
        {each.name: each.traits for each in replicas if not each.is_worker}
        for replicas in (survey.running, survey.wanted)
    )
    lines = {name: f"add {name}" for name in after if name not in before}
    lines |= {name: f"remove {name}" for name in before if name not in after}
    for name in filter(after.__contains__, before):
        if words := differences(before[name], after[name]):
            lines[name] = f"restart {name}: {words}"
    return lines


def _names(changes: Changes, number: int) -> dict[str, str]:
    """By slot. A worker keeps its name for life, so the one that replaces it needs another."""
    taken = {worker.slot for worker in changes.old}
    new = {
        each.slot: f"{each.slot}.{number}" if each.slot in taken else each.slot
        for each in changes.new
    }
    return {worker.slot: worker.name for worker in changes.kept} | new


def _named(step: Step, names: dict[str, str]) -> Step:
    return Step(step.action, [replace(each, name=names[each.slot]) for each in step.workers])


def _listed(workers: Sequence[Replica]) -> str:
    return ", ".join(worker.name for worker in workers)
