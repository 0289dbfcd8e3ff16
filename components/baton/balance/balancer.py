"""One turn of the balancer: read the workers, ask the policy, and make its move."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from baton.balance.policy import Memory, Move, Obstacle, Stuck, decide
from baton.balance.settings import Rules
from baton.balance.window import ROLES, Counters, Role, Window, WorkerSnapshot
from baton.errors import BatonError
from baton.runtime.members import Member
from baton.top.scrape import Scrape, scrape

logger = logging.getLogger(__name__)

_REFUSAL_SECONDS = 60  # before a worker that refused is asked again
_REPEAT_SECONDS = 60  # before the same obstacle is logged again


class Balancer:
    def __init__(
        self,
        rules: Rules,
        change_role: Callable[[str, str], object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._rules = rules
        self._change_role = change_role
        self._clock = clock
        self._window = Window(rules.window_seconds)
        self._memory = Memory()
        self._refused_at: dict[str, float] = {}
        self._logged_at: dict[Obstacle, float] = {}

    def turn(self, members: Sequence[Member]) -> None:
        now = self._clock()
        sides = self._window.add(now, _read(members))
        lost = [r for r in ROLES if any((m.role, m.state) == (r, "failed") for m in members)]
        unwilling = [name for name, at in self._refused_at.items() if now - at < _REFUSAL_SECONDS]
        self._memory, verdict = decide(
            self._rules, sides, self._memory, now, lost=lost, unwilling=unwilling
        )
        if isinstance(verdict, Stuck):
            if now - self._logged_at.get(verdict.obstacle, -math.inf) >= _REPEAT_SECONDS:
                self._logged_at[verdict.obstacle] = now
                logger.warning("No worker can move: %s", verdict.reason)
        elif verdict is not None and not self._move(verdict):
            # The cool-down stands, since a call that got no answer may yet take effect.
            self._refused_at[verdict.worker] = now
            self._memory = replace(self._memory, moved_at=self._clock())

    def _move(self, move: Move) -> bool:
        try:
            self._change_role(move.worker, move.role)
        except BatonError as error:
            logger.warning("Could not move %s to %s: %s", move.worker, move.role, error)
            return False
        logger.info("Moved %s to %s: %s", *move, extra={"fields": move._asdict()})
        return True


def _read(members: Sequence[Member]) -> list[WorkerSnapshot]:
    """Workers that are not ready, or do not answer, count for neither side."""
    ready = [(m, role) for m in members for role in ROLES if (m.role, m.state) == (role, "ready")]
    with ThreadPoolExecutor(32) as pool:  # so that a frozen worker delays no other
        pages = pool.map(scrape, [member.metrics_url for member, _ in ready])
    return [
        _reading(member, role, page)
        for (member, role), page in zip(ready, pages, strict=True)
        if page is not None
    ]


def _reading(member: Member, role: Role, page: Scrape) -> WorkerSnapshot:
    first, between = "baton_time_to_first_token_seconds", "baton_inter_token_latency_seconds"
    names = (f"{first}_count", f"{first}_sum", f"{between}_count", f"{between}_sum")
    waiting = page.value("baton_requests", state="waiting")
    blocks = page.value("baton_kv_blocks") or 1
    return WorkerSnapshot(
        member.name,
        role,
        Counters(*map(page.value, (*names, "baton_step_time_seconds_sum"))),
        waiting,
        running=page.value("baton_requests") - waiting,
        active=page.value("baton_kv_blocks", state="active") / blocks,
        leased=page.value("baton_kv_blocks", state="leased") / blocks,
        pid=member.pid,
    )
