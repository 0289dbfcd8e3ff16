"""How near a side is to its limit, with the workers that it has or with one fewer. Pure."""

import math
from statistics import fmean
from typing import NamedTuple

from baton.balance.window import Side

_QUEUES_FROM = 0.5  # the share of the time that workers are busy
_BUSIEST = 0.9  # beyond it, a small rise in traffic makes a long queue
_MOSTLY_LEASED = 0.5


class Strain(NamedTuple):
    """1 is the limit. It is 0 where the number of workers is not what makes requests slow."""

    share: float
    cause: str


def prefill_strain(side: Side, limit_ms: float, count: int) -> Strain:
    busy_now, busy = side.work / len(side.workers), side.work / count
    if count < len(side.workers) and busy > _BUSIEST:
        return Strain(math.inf, f"prefill is {min(busy, 1):.0%} busy")
    if fmean(worker.leased for worker in side.workers) > _MOSTLY_LEASED:
        return Strain(0, "prefill waits for decode to pull")
    if busy < _QUEUES_FROM and not side.waiting:
        return Strain(0, f"prefill is {busy:.0%} busy")
    # Finished requests tell of the past. The queue tells what the next one will wait.
    queue_seconds = side.waiting * busy_now / side.served if side.served else 0
    ms = max(side.latency, queue_seconds) * 1e3
    if count < len(side.workers):
        ms *= (1 - busy_now) / (1 - busy)  # as the wait in any queue grows
    cause = f"first tokens take {ms:,.0f} ms of {limit_ms:,g}, with {side.waiting:,.0f} waiting"
    return Strain(ms / limit_ms, cause)


def decode_strain(side: Side, limit_ms: float, count: int) -> Strain:
    requests = side.running + side.waiting
    # A request that waits for room makes no tokens, which the mean does not show until it runs.
    growth = requests / side.running if side.running else 1
    pools = sum(worker.active for worker in side.workers)
    if count < len(side.workers):
        # The load of the workers that left last has yet to reach the others.
        growth *= len(side.workers) / count * (1 + side.left_behind / pools if pools else 1)
    pool = pools / len(side.workers) * growth
    if side.work / count < _QUEUES_FROM and not side.waiting:
        return Strain(0, f"decode is {side.work / count:.0%} busy")
    if requests <= count:
        return Strain(0, "decode has a worker for each stream")
    ms = side.latency * growth * 1e3
    return max(
        Strain(
            ms / limit_ms,
            f"tokens are {ms:,.1f} ms apart of {limit_ms:,g}, with {side.waiting:,.0f} waiting",
        ),
        Strain(pool, f"streams need {pool:.0%} of decode's KV cache"),
    )
