"""How near a role is to its limit, with the workers that it has or with one fewer. Pure."""

import math
from statistics import fmean
from typing import NamedTuple

from baton.balance.window import RoleLoad

_QUEUEING_UTILIZATION = 0.5  # requests hardly queue at workers that are less busy
_MAX_UTILIZATION = 0.9  # beyond it, a small rise in traffic makes a long queue
_MOSTLY_LEASED = 0.5


class Pressure(NamedTuple):
    """1 is the limit. It is 0 where the number of workers is not what makes requests slow."""

    share: float
    cause: str


def prefill_pressure(load: RoleLoad, limit_ms: float, num_workers: int) -> Pressure:
    busy_now, busy = load.busy_workers / len(load.workers), load.busy_workers / num_workers
    if num_workers < len(load.workers) and busy > _MAX_UTILIZATION:
        return Pressure(math.inf, f"prefill is {min(busy, 1):.0%} busy")
    if fmean(worker.leased for worker in load.workers) > _MOSTLY_LEASED:
        return Pressure(0, "prefill waits for decode to pull")
    if busy < _QUEUEING_UTILIZATION and not load.waiting:
        return Pressure(0, f"prefill is {busy:.0%} busy")
    # The mean latency covers only finished requests, so the wait in the queue is estimated too.
    queue_seconds = 0.0
    if load.tokens_per_second:
        queue_seconds = load.waiting * busy_now / load.tokens_per_second
    ms = max(load.latency, queue_seconds) * 1e3
    if num_workers < len(load.workers):
        ms *= (1 - busy_now) / (1 - busy)  # a queue's wait is proportional to 1 / (1 - busy)
    cause = f"first tokens take {ms:,.0f} ms of {limit_ms:,g}, with {load.waiting:,.0f} waiting"
    return Pressure(ms / limit_ms, cause)


def decode_pressure(load: RoleLoad, limit_ms: float, num_workers: int) -> Pressure:
    requests = load.running + load.waiting
    # A request that waits for room makes no tokens, which the mean does not show until it runs.
    growth = requests / load.running if load.running else 1
    pools = sum(worker.active for worker in load.workers)
    if num_workers < len(load.workers):
        # Workers that have left decode still run streams, whose successors will come here.
        returning = load.kv_usage_on_prefill / pools if pools else 0
        growth *= len(load.workers) / num_workers * (1 + returning)
    pool = pools / len(load.workers) * growth
    busy = load.busy_workers / num_workers
    if busy < _QUEUEING_UTILIZATION and not load.waiting:
        return Pressure(0, f"decode is {busy:.0%} busy")
    if requests <= num_workers:
        return Pressure(0, "decode has a worker for each stream")
    ms = load.latency * growth * 1e3
    return max(
        Pressure(
            ms / limit_ms,
            f"tokens are {ms:,.1f} ms apart of {limit_ms:,g}, with {load.waiting:,.0f} waiting",
        ),
        Pressure(pool, f"streams need {pool:.0%} of decode's KV cache"),
    )
