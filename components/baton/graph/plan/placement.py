"""Which GPUs each worker gets, and how much of their memory. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.errors import BatonError


@dataclass(frozen=True)
class GpuDemand:
    name: str
    count: int  # 0 for a worker on the CPU
    pinned: tuple[str, ...] | None = None  # the GPUs that its settings name
    share: float | None = None  # the part of their memory that its settings ask for
    required: bool = False  # even on a machine with no GPU, the CPU will not do


@dataclass(frozen=True)
class Placement:
    gpus: tuple[str, ...]
    share: float


class GpuShortageError(BatonError):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name  # of the worker that gets no GPU


def place(demands: Sequence[GpuDemand], gpus: Sequence[str]) -> list[Placement]:
    """Spread workers over the least used GPUs. Those that must share one divide its memory."""
    users: dict[str, list[GpuDemand]] = {}
    chosen: dict[str, tuple[str, ...]] = {}
    for demand in sorted(demands, key=_priority):
        chosen[demand.name] = _choose(demand, gpus, users)
        for gpu in chosen[demand.name]:
            users.setdefault(gpu, []).append(demand)
    even = {gpu: _even_share(gpu, sharers) for gpu, sharers in users.items()}
    return [
        Placement(
            chosen[demand.name],
            demand.share or min((even[gpu] for gpu in chosen[demand.name]), default=1.0),
        )
        for demand in demands
    ]


def _priority(demand: GpuDemand) -> tuple[bool, bool, int]:
    """Pinned workers choose first, then those that want whole GPUs, and the largest of each."""
    return demand.pinned is None, demand.share != 1, -demand.count


def _choose(
    demand: GpuDemand, gpus: Sequence[str], users: dict[str, list[GpuDemand]]
) -> tuple[str, ...]:
    offered = gpus if demand.pinned is None else demand.pinned
    needs = f"{demand.name} needs {demand.count} {'GPU' if demand.count == 1 else 'GPUs'}"
    if len(offered) < demand.count and (demand.required or (gpus and demand.pinned is None)):
        fix = "lower `gpus` or the parallel sizes, or run it on a node that has enough"
        raise GpuShortageError(demand.name, f"{needs}, but there are {len(offered)}; {fix}")
    if demand.pinned is not None:
        return demand.pinned
    free = [gpu for gpu in gpus if _unclaimed_share(users.get(gpu, [])) > 0]
    if gpus and len(free) < demand.count:
        raise GpuShortageError(
            demand.name,
            f"{needs}, but other workers hold {len(gpus) - len(free)} of the {len(gpus)}; "
            "run fewer workers there, or give each a smaller `gpu-memory-share`",
        )
    fitting = [gpu for gpu in free if _unclaimed_share(users.get(gpu, [])) >= (demand.share or 0)]
    candidates = fitting if len(fitting) >= demand.count else free
    return tuple(sorted(candidates, key=lambda gpu: len(users.get(gpu, ())))[: demand.count])


def _unclaimed_share(sharers: Sequence[GpuDemand]) -> float:
    return round(1 - sum(demand.share or 0 for demand in sharers), 6)


def _even_share(gpu: str, sharers: list[GpuDemand]) -> float:
    """What each sharer gets that did not ask for a part of its own."""
    unclaimed = _unclaimed_share(sharers)
    others = sum(demand.share is None for demand in sharers)
    if unclaimed < 0 or (unclaimed == 0 and others):
        names = ", ".join(demand.name for demand in sharers)
        raise GpuShortageError(
            sharers[-1].name,
            f"{names} share GPU {gpu}, but their gpu-memory-share is over 1 in all; "
            "lower it, or run fewer workers there",
        )
    return unclaimed / max(others, 1)
