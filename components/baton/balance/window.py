"""From the workers' counters to the recent load of each role. It does no I/O."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, Role] = ("prefill", "decode")


class Counters(NamedTuple):
    """Counted since the worker's process began, through every role that it has had."""

    first_tokens: float = 0
    first_token_seconds: float = 0
    gaps: float = 0  # between two tokens of a stream
    gap_seconds: float = 0
    busy_seconds: float = 0


@dataclass(frozen=True)
class WorkerSnapshot:
    """One worker at one moment."""

    name: str
    role: Role
    counters: Counters
    waiting: float = 0
    running: float = 0
    active: float = 0  # this and `leased` are shares of its KV pool
    leased: float = 0
    pid: int | None = None


@dataclass(frozen=True)
class RoleLoad:
    """The workers that have a role now, and that role's means over the window."""

    workers: tuple[WorkerSnapshot, ...]
    latency: float = 0  # in seconds: to the first token on prefill, between tokens on decode
    busy_workers: float = 0
    tokens_per_second: float = 0  # first tokens on prefill, later ones on decode
    kv_usage_on_prefill: float = 0  # in pools, by streams on workers that have left decode

    @property
    def waiting(self) -> float:
        return sum(worker.waiting for worker in self.workers)

    @property
    def running(self) -> float:
        return sum(worker.running for worker in self.workers)


class _Interval(NamedTuple):
    seconds: float
    tokens: float
    latency_seconds: float
    busy_seconds: float


class MetricsWindow:
    """Sums by role, not by worker, so that a role's load still adds up after a move."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._read_at: float | None = None
        self._latest: dict[tuple[str, int | None], Counters] = {}
        self._intervals: dict[Role, deque[_Interval]] = {role: deque() for role in ROLES}
        self._stalled_since: dict[Role, float] = {}

    def add(self, now: float, snapshots: Sequence[WorkerSnapshot]) -> dict[Role, RoleLoad]:
        seconds = 0 if self._read_at is None else now - self._read_at
        deltas = [(worker, delta) for worker in snapshots if (delta := self._delta(worker))]
        self._read_at = now
        self._latest = {(worker.name, worker.pid): worker.counters for worker in snapshots}
        kv_usage_on_prefill = sum(
            worker.active for worker, delta in deltas if worker.role == "prefill" and delta.gaps
        )
        loads = {}
        for role in ROLES:
            workers = tuple(worker for worker in snapshots if worker.role == role)
            latest = _interval(role, seconds, [pair for pair in deltas if pair[0].role == role])
            total = self._total(role, latest)
            mean = total.latency_seconds / total.tokens if total.tokens else 0
            loads[role] = RoleLoad(
                workers,
                max(mean, self._stalled_seconds(role, now, workers, latest)),
                total.busy_seconds / total.seconds if total.seconds else 0,
                total.tokens / total.seconds if total.seconds else 0,
                kv_usage_on_prefill if role == "decode" else 0,
            )
        return loads

    def _delta(self, snapshot: WorkerSnapshot) -> Counters | None:
        """None for a worker that is new, was silent last time, or has reset its counters."""
        if (earlier := self._latest.get((snapshot.name, snapshot.pid))) is None:
            return None
        delta = Counters(*(new - old for new, old in zip(snapshot.counters, earlier, strict=True)))
        return delta if min(delta) >= 0 else None

    def _total(self, role: Role, latest: _Interval) -> _Interval:
        intervals = self._intervals[role]
        intervals.append(latest)
        while sum(past.seconds for past in intervals) - intervals[0].seconds >= self._seconds:
            intervals.popleft()
        return _Interval(*map(sum, zip(*intervals, strict=True)))

    def _stalled_seconds(
        self, role: Role, now: float, workers: Sequence[WorkerSnapshot], latest: _Interval
    ) -> float:
        """A role that finishes nothing reports no latency, though its requests grow old."""
        if latest.tokens or not any(worker.waiting or worker.running for worker in workers):
            self._stalled_since.pop(role, None)
            return 0
        return now - self._stalled_since.setdefault(role, now)


def _interval(
    role: Role, seconds: float, deltas: Sequence[tuple[WorkerSnapshot, Counters]]
) -> _Interval:
    def busy(snapshot: WorkerSnapshot, delta: Counters) -> float:
        # Some engines report no steps, and none reports a step before its end.
        return delta.busy_seconds or (seconds if snapshot.running else 0)

    # A prefill worker that still has streams from decode looks busy even with no prompt to
    # compute, so it is counted as the mean of the others.
    typical = [pair for pair in deltas if role == "decode" or not pair[1].gaps] or deltas
    busy_seconds = len(deltas) * fmean(busy(*pair) for pair in typical) if deltas else 0
    total = Counters(*map(sum, zip(*(delta for _, delta in deltas), strict=True)))
    if role == "prefill":
        return _Interval(seconds, total.first_tokens, total.first_token_seconds, busy_seconds)
    return _Interval(seconds, total.gaps, total.gap_seconds, busy_seconds)
