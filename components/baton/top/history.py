"""The scrapes of the last minute, from which come each process's rates and averages."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from baton.runtime.members import Member
from baton.top.scrape import Scrape

RATE_SECONDS = 5
WINDOW_SECONDS = 60


@dataclass(frozen=True)
class ProcessMetrics:
    """The scrapes are empty for a process that does not answer."""

    member: Member
    now: Scrape
    recent: Scrape  # the growth over the last few seconds
    window: Scrape  # over the last minute; during the first minute, since the process began
    is_windowed: bool = False


class History:
    def __init__(self) -> None:
        self._scrapes: dict[tuple[str, int | None], deque[Scrape]] = {}

    def add(
        self, members: Sequence[Member], scrapes: Sequence[Scrape | None]
    ) -> list[ProcessMetrics]:
        # The process id is part of the key, since a restart resets the counters.
        keys = [(member.name, member.pid) for member in members]
        self._scrapes = {key: self._scrapes.get(key, deque()) for key in keys}
        return [
            _process_metrics(member, self._scrapes[key], latest)
            for member, key, latest in zip(members, keys, scrapes, strict=True)
        ]


def _process_metrics(member: Member, earlier: deque[Scrape], now: Scrape | None) -> ProcessMetrics:
    if now is None:
        return ProcessMetrics(member, Scrape(), Scrape(), Scrape())
    earlier.append(now)
    while len(earlier) > 1 and now.seconds - earlier[1].seconds >= WINDOW_SECONDS:
        earlier.popleft()
    older = [past for past in earlier if now.seconds - past.seconds >= RATE_SECONDS]
    recent = now - (older[-1] if older else earlier[0])
    is_windowed = now.seconds - earlier[0].seconds >= WINDOW_SECONDS
    window = now - earlier[0] if is_windowed else now
    return ProcessMetrics(member, now, recent, window, is_windowed)
