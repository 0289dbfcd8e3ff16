"""From the workers' counters to how each side has fared lately. It does no I/O."""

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
    active: float = 0  # shares of its KV pool
    leased: float = 0
    pid: int | None = None


@dataclass(frozen=True)
class Side:
    """The workers that have a role now, and what that role went through in the window."""

    workers: tuple[WorkerSnapshot, ...]
    latency: float = 0  # in seconds: to the first token on prefill, between tokens on decode
    work: float = 0  # how many workers it kept busy
    served: float = 0  # first tokens, or later ones, in a second
    left_behind: float = 0  # the pools that streams still fill on workers now on prefill

    @property
    def waiting(self) -> float:
        return sum(worker.waiting for worker in self.workers)

    @property
    def running(self) -> float:
        return sum(worker.running for worker in self.workers)


class _Interval(NamedTuple):
    seconds: float
    served: float
    latency_seconds: float
    busy_seconds: float


class Window:
    """Sums by role, not by worker, so that a side's load still adds up after a move."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._read_at: float | None = None
        self._latest: dict[tuple[str, int | None], Counters] = {}
        self._intervals: dict[Role, deque[_Interval]] = {role: deque() for role in ROLES}
        self._stuck_since: dict[Role, float] = {}

    def add(self, now: float, readings: Sequence[WorkerSnapshot]) -> dict[Role, Side]:
        seconds = 0 if self._read_at is None else now - self._read_at
        grown = [(each, growth) for each in readings if (growth := self._growth(each))]
        self._read_at, self._latest = (
            now,
            {(each.name, each.pid): each.counters for each in readings},
        )
        left = sum(each.active for each, new in grown if each.role == "prefill" and new.gaps)
        sides = {}
        for role in ROLES:
            workers = tuple(each for each in readings if each.role == role)
            latest = _interval(role, seconds, [pair for pair in grown if pair[0].role == role])
            total = self._total(role, latest)
            mean = total.latency_seconds / total.served if total.served else 0
            sides[role] = Side(
                workers,
                max(mean, self._stuck_seconds(role, now, workers, latest)),
                total.busy_seconds / total.seconds if total.seconds else 0,
                total.served / total.seconds if total.seconds else 0,
                left if role == "decode" else 0,
            )
        return sides

    def _growth(self, reading: WorkerSnapshot) -> Counters | None:
        """None for a worker that is new, was silent last time, or has begun to count anew."""
        if (earlier := self._latest.get((reading.name, reading.pid))) is None:
            return None
        growth = Counters(*(new - old for new, old in zip(reading.counters, earlier, strict=True)))
        return growth if min(growth) >= 0 else None

    def _total(self, role: Role, latest: _Interval) -> _Interval:
        intervals = self._intervals[role]
        intervals.append(latest)
        while sum(each.seconds for each in intervals) - intervals[0].seconds >= self._seconds:
            intervals.popleft()
        return _Interval(*map(sum, zip(*intervals, strict=True)))

    def _stuck_seconds(
        self, role: Role, now: float, workers: Sequence[WorkerSnapshot], latest: _Interval
    ) -> float:
        """A side that finishes nothing reports no latency, though its requests grow old."""
        if latest.served or not any(each.waiting or each.running for each in workers):
            self._stuck_since.pop(role, None)
            return 0
        return now - self._stuck_since.setdefault(role, now)


def _interval(
    role: Role, seconds: float, grown: Sequence[tuple[WorkerSnapshot, Counters]]
) -> _Interval:
    def busy(reading: WorkerSnapshot, new: Counters) -> float:
        # Some engines report no steps, and none reports a step before its end.
        return new.busy_seconds or seconds * bool(reading.running)

    # Streams left from its time on decode keep a prefill worker stepping with no prompt to compute.
    typical = [pair for pair in grown if role == "decode" or not pair[1].gaps] or grown
    busy_seconds = len(grown) * fmean(busy(*pair) for pair in typical) if grown else 0
    total = Counters(*map(sum, zip(*(new for _, new in grown), strict=True)))
    if role == "prefill":
        return _Interval(seconds, total.first_tokens, total.first_token_seconds, busy_seconds)
    return _Interval(seconds, total.gaps, total.gap_seconds, busy_seconds)
