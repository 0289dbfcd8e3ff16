"""What an apply would do, from what each node runs and would run. It changes nothing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from baton.errors import BatonError
from baton.graph.apply.changes import Changes, clashes, compare, differences, in_words
from baton.graph.apply.messages import Replica, Revision, Survey
from baton.graph.apply.peers import Peers
from baton.graph.apply.schedule import Step, fit
from baton.graph.plan.namespaces import new_suffix


@dataclass(frozen=True)
class Proposal:
    running: list[Replica]
    changes: list[str]  # in words
    restarted: list[str]  # the names of the frontends and the balancer that change
    steps: list[Step]
    names: dict[str, str]  # of the worker that each slot will have
    number: int  # of this apply, counting those that changed something

    def lines(self) -> Iterator[str]:
        yield "Changes:" if self.changes else "The graph already matches the file."
        yield from (f"  {change}" for change in self.changes)
        if any(step.action == "stop" for step in self.steps[:-1]):
            yield "There is no room for all old and new workers at once, so they go in turns:"
            yield from (f"  {step.action} {listed(step.workers)}" for step in self.steps)


async def propose(peers: Peers, revision: Revision) -> Proposal:
    peers.check_answering()
    survey = await _survey(peers, revision)
    wanted = _workers(survey.wanted)
    is_balanced = any(each.role == "balancer" for each in survey.wanted)
    changes, steps = fit(compare(_workers(survey.running), wanted, is_balanced), wanted)
    others = _other_changes(survey)
    words = [*others.values(), *survey.in_place, *in_words(changes)]
    number = _last_number(peers, survey) + bool(words)
    names = _names(changes, number)
    steps = [_named(step, names) if step.action == "start" else step for step in steps]
    return Proposal(survey.running, words, list(others), steps, names, number)


def listed(workers: Sequence[Replica]) -> str:
    return ", ".join(worker.name for worker in workers)


async def _survey(peers: Peers, revision: Revision) -> Survey:
    """A model keeps its namespace, unless its old and new workers could not share it."""
    latest = max(peers.nodes, key=lambda node: node.scale_version)
    suffixes = dict(latest.applied.suffixes) if latest.applied else {}
    survey = await _ask(peers, revision, suffixes)
    running = _workers(survey.running)
    # After an apply that did not finish, a model's workers may be in several namespaces.
    choices: dict[str, list[str]] = {}
    for model, suffix in dict.fromkeys((each.model, each.suffix) for each in running):
        choices.setdefault(model, []).append(suffix)
    for model, own in choices.items():
        own.append(f"{new_suffix(model)}-{_last_number(peers, survey) + 1}")
    while True:
        chosen = suffixes | {model: own[0] for model, own in choices.items()}
        if chosen != suffixes:
            survey, suffixes = await _ask(peers, revision, chosen), chosen
        if not (found := clashes(running, _workers(survey.wanted))):
            return survey
        for model, trait in found.items():
            del choices[model][0]
            if not choices[model]:
                raise BatonError(
                    f"old and new workers of {model} differ in {trait}, so they cannot share the "
                    "namespace that the file names for them; give the new ones another"
                )


async def _ask(peers: Peers, revision: Revision, suffixes: Mapping[str, str]) -> Survey:
    answers = await peers.call("survey", revision=revision, suffixes=suffixes)
    surveys = [msgspec.convert(answer, Survey) for answer in answers]
    if absent := sorted(set(surveys[0].nodes) - {node.name for node in peers.nodes}):
        raise BatonError(f"the file has processes on the node {absent[0]}, which is not running")
    return replace(
        surveys[0],
        running=[each for survey in surveys for each in survey.running],
        wanted=[each for survey in surveys for each in survey.wanted],
    )


def _workers(replicas: Sequence[Replica]) -> list[Replica]:
    return [each for each in replicas if each.is_worker]


def _last_number(peers: Peers, survey: Survey) -> int:
    in_names = (int(each.name.partition(".")[2] or 0) for each in survey.running)
    return max((*in_names, *(node.applied.number for node in peers.nodes if node.applied)))


def _other_changes(survey: Survey) -> dict[str, str]:
    """Those of the frontends and the balancer, in words and by name."""
    before, after = (
        {each.name: each for each in replicas if not each.is_worker}
        for replicas in (survey.running, survey.wanted)
    )
    lines = {name: f"add {name}" for name in after if name not in before}
    lines |= {name: f"remove {name}" for name in before if name not in after}
    for name in filter(after.__contains__, before):
        words = differences(before[name].traits, after[name].traits)
        if words or before[name].has_ended:
            lines[name] = f"restart {name}: {words or 'it is not running'}"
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
