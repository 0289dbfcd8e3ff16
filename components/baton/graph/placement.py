"""Which GPUs each worker gets, and how much of their memory. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.errors import BatonError


@dataclass(frozen=True)
class Demand:
    name: str
    count: int  # 0 for a worker on the CPU
    pinned: tuple[str, ...] | None = None  # the GPUs that its settings name
    share: float | None = None  # the part of their memory that its settings ask for


@dataclass(frozen=True)
class Placement:
    gpus: tuple[str, ...]
    share: float


def place(demands: Sequence[Demand], gpus: Sequence[str]) -> list[Placement]:
    """Spread workers over the least used GPUs. Those that must share one divide its memory."""
    users: dict[str, list[Demand]] = {}
    chosen: dict[str, tuple[str, ...]] = {}
    for demand in sorted(demands, key=lambda each: (each.pinned is None, -each.count)):
        if demand.pinned is None and 0 < len(gpus) < demand.count:
            raise BatonError(f"{demand.name} needs {demand.count} GPUs, but there are {len(gpus)}")
        least_used = sorted(gpus, key=lambda gpu: len(users.get(gpu, ())))[: demand.count]
        chosen[demand.name] = tuple(least_used) if demand.pinned is None else demand.pinned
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


def _even_share(gpu: str, sharers: list[Demand]) -> float:
    """What each sharer gets that did not ask for a part of its own."""
    left = round(1 - sum(demand.share or 0 for demand in sharers), 6)
    others = sum(demand.share is None for demand in sharers)
    if left < 0 or (left == 0 and others):
        names = ", ".join(demand.name for demand in sharers)
        raise BatonError(f"{names} share GPU {gpu}, but their gpu-memory-share is over 1 in all")
    return left / max(others, 1)
