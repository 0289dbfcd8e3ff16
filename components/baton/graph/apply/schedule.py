"""The order in which workers start and stop, so that each fits and every model is served. Pure."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from baton.errors import BatonError
from baton.graph.apply.changes import Changes
from baton.graph.apply.messages import Replica
from baton.settings.worker import DECODING_ROLES

_Resource = tuple[str, str]  # a machine's address, and such as "GPU 0"
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Step:
    action: Literal["start", "stop"]
    workers: list[Replica]


class NoRoomError(BatonError):
    """No order keeps every model served."""


def fit(changes: Changes, wanted: Sequence[Replica]) -> tuple[Changes, list[Step]]:
    """Workers that the file leaves as they are get replaced too, if only that makes room."""
    try:
        return changes, schedule(changes)
    except NoRoomError:
        for wider in _wider(changes, wanted):
            with contextlib.suppress(NoRoomError):
                return wider, schedule(wider)
        raise


def _wider(changes: Changes, wanted: Sequence[Replica]) -> Iterator[Changes]:
    shares = {worker.slot: worker.gpu_share for worker in wanted}
    large = [each for each in changes.kept if each.gpu_share > shares[each.slot] + _ROUNDING]
    if large:
        changes = changes.replacing(large, wanted, "it must do with less of its GPU's memory")
        yield changes
    for worker in {(each.group, each.node): each for each in changes.kept if each.gpus}.values():
        yield changes.replacing([worker], wanted, "it makes room for a new worker meanwhile")


def schedule(changes: Changes) -> list[Step]:
    """As many new workers start at once as there is room for. An old one stops only for room."""
    staying, old, steps = list(changes.kept), list(changes.old), list[Step]()
    models = {worker.model for worker in (*changes.kept, *changes.new)}
    pending = _roles_in_turn(changes.new)
    while pending:
        load, started, left = _load([*staying, *old]), [], []
        for worker in pending:
            if placed := _placed(worker, load):
                started.append(placed)
                _add(load, placed)
            else:
                left.append(worker)
        pending = left
        if started:
            staying += started
            steps.append(Step("start", started))
        else:
            leaving = _making_room(staying, old, pending, models)
            old = [worker for worker in old if worker not in leaving]
            steps.append(Step("stop", leaving))
    return [*steps, Step("stop", old)] if old else steps


def _roles_in_turn(workers: Sequence[Replica]) -> list[Replica]:
    """New weights can serve once they have a worker of each role, and often with decode alone."""
    seen, turns = Counter[tuple[str, str]](), {}
    for worker in workers:
        turns[worker.name] = seen[worker.model, worker.role]
        seen[worker.model, worker.role] += 1
    return sorted(workers, key=lambda each: (turns[each.name], each.role not in DECODING_ROLES))


def _making_room(
    staying: Sequence[Replica], old: Sequence[Replica], pending: Sequence[Replica], models: set[str]
) -> list[Replica]:
    running = [*staying, *old]
    needed = {resource for worker in pending for resource in _possible_resources(worker)}
    in_the_way = [worker for worker in old if needed & _claims(worker).keys()]
    peers = Counter((worker.model, worker.role) for worker in running if worker.is_serving)
    in_the_way.sort(
        key=lambda each: (each.is_serving, -peers[each.model, each.role], each.role != "prefill")
    )
    served = _served(running) & models
    for worker in in_the_way:
        if served <= _served(each for each in running if each is not worker):
            return _with_stranded(worker, running, old)
    raise NoRoomError(_no_room(pending[0], running))


def _with_stranded(
    worker: Replica, running: Sequence[Replica], old: Sequence[Replica]
) -> list[Replica]:
    """Old prefill workers must not outlast the last worker to which they hand over."""
    if answers_in(worker, (each for each in running if each is not worker)):
        return [worker]
    return [
        each for each in old if (each.model, each.namespace) == (worker.model, worker.namespace)
    ]


def answers_in(worker: Replica, others: Iterable[Replica]) -> bool:
    """Whether one of `others` could take over a request of this worker."""
    return bool(
        _served(each for each in others if each.namespace == worker.namespace) & {worker.model}
    )


def _served(workers: Iterable[Replica]) -> set[str]:
    serving = [worker for worker in workers if worker.is_serving]
    prefilled = {(worker.model, worker.namespace) for worker in serving if worker.role == "prefill"}
    return {
        worker.model
        for worker in serving
        if worker.role in DECODING_ROLES
        if worker.role == "aggregated"
        or worker.serves_alone
        or (worker.model, worker.namespace) in prefilled
    }


def _claims(worker: Replica) -> dict[_Resource, float]:
    parts = worker.claims | {f"GPU {gpu}": worker.gpu_share for gpu in worker.gpus}
    return {(machine, name): part for machine in worker.machines for name, part in parts.items()}


def _possible_resources(worker: Replica) -> set[_Resource]:
    return set(_claims(replace(worker, gpus=worker.gpu_choices or worker.gpus)))


def _load(workers: Iterable[Replica]) -> dict[_Resource, float]:
    load: dict[_Resource, float] = defaultdict(float)
    for worker in workers:
        _add(load, worker)
    return load


def _add(load: dict[_Resource, float], worker: Replica) -> None:
    for resource, part in _claims(worker).items():
        load[resource] += part


def _lacking(worker: Replica, load: dict[_Resource, float]) -> list[_Resource]:
    return [each for each, part in _claims(worker).items() if load[each] + part > 1 + _ROUNDING]


def _placed(worker: Replica, load: dict[_Resource, float]) -> Replica | None:
    """On the GPUs that a fresh start would give it, or else on the least used of its node."""
    if not _lacking(worker, load):
        return worker
    if not worker.gpu_choices:
        return None
    by_use = sorted(worker.gpu_choices, key=lambda gpu: load[worker.machines[0], f"GPU {gpu}"])
    moved = replace(worker, gpus=tuple(by_use[: len(worker.gpus)]))
    return None if _lacking(moved, load) else moved


def _no_room(worker: Replica, running: Sequence[Replica]) -> str:
    resource = _lacking(worker, _load(running))[0]
    holders = ", ".join(each.name for each in running if resource in _claims(each))
    where = f" of the node {worker.node}" if worker.node else ""
    if resource[1].startswith("GPU"):
        way = "a free GPU, or a `gpu-memory-share` that leaves room for the old and the new worker"
    elif resource[1].startswith("port"):
        way = "a worker without a fixed port"
    else:
        way = "a smaller `host-cache-gb`"
    return (
        f"there is no room for a new {worker.slot}: {resource[1]}{where} is taken by {holders}, "
        f"and no more workers can stop without leaving a model unserved. It would work with {way}, "
        "or with a second replica that serves meanwhile. Otherwise use `baton down` and `baton up`"
    )
