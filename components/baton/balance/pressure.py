"""How near a side is to its limit, with the workers that it has or with one fewer. Pure."""

import math
from statistics import fmean
from typing import NamedTuple

from baton.balance.window import RoleLoad

_QUEUEING_UTILIZATION = 0.5  # the share of the time that workers are busy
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
    # Finished requests tell of the past. The queue tells what the next one will wait.
    queue_seconds = (
        load.waiting * busy_now / load.tokens_per_second if load.tokens_per_second else 0
    )
    ms = max(load.latency, queue_seconds) * 1e3
    if num_workers < len(load.workers):
        ms *= (1 - busy_now) / (1 - busy)  # as the wait in any queue grows
    cause = f"first tokens take {ms:,.0f} ms of {limit_ms:,g}, with {load.waiting:,.0f} waiting"
    return Pressure(ms / limit_ms, cause)


def decode_pressure(load: RoleLoad, limit_ms: float, num_workers: int) -> Pressure:
    requests = load.running + load.waiting
    # A request that waits for room makes no tokens, which the mean does not show until it runs.
    growth = requests / load.running if load.running else 1
    pools = sum(worker.active for worker in load.workers)
    if num_workers < len(load.workers):
        # The load of the workers that left last has yet to reach the others.
        growth *= (
            len(load.workers) / num_workers * (1 + load.kv_usage_on_prefill / pools if pools else 1)
        )
    pool = pools / len(load.workers) * growth
    if load.busy_workers / num_workers < _QUEUEING_UTILIZATION and not load.waiting:
        return Pressure(0, f"decode is {load.busy_workers / num_workers:.0%} busy")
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
