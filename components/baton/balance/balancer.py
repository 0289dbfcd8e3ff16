"""One step of the balancer: read the workers, ask the policy, and make its move."""

import functools
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from baton.balance.policy import Blocked, Move, Obstacle, PolicyState, decide
from baton.balance.settings import Rules
from baton.balance.window import ROLES, Counters, MetricsWindow, Role, WorkerSnapshot
from baton.errors import BatonError
from baton.runtime.members import Member
from baton.top.scrape import Scrape, scrape_all

logger = logging.getLogger(__name__)

_REFUSAL_SECONDS = 60  # before a worker that refused is asked again
_REPEAT_SECONDS = 60  # before the same obstacle is logged again


class Balancer:
    """A worker can serve only its own model, so each model is balanced by itself."""

    def __init__(
        self,
        rules: Rules,
        change_role: Callable[[str, str], object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._new_balancer = functools.partial(_ModelBalancer, rules, change_role, clock)
        self._balancers: dict[str | None, _ModelBalancer] = {}

    def step(self, members: Sequence[Member]) -> None:
        by_model: dict[str | None, list[Member]] = {}
        for member in members:
            if member.is_worker:
                by_model.setdefault(member.model, []).append(member)
        self._balancers = {
            model: self._balancers.get(model) or self._new_balancer() for model in by_model
        }
        for model, workers in by_model.items():
            if len(by_model) == 1:
                self._balancers[model].step(workers, "")
            elif any(worker.role == "prefill" for worker in workers):
                self._balancers[model].step(workers, f" of {model}")


class _ModelBalancer:
    def __init__(
        self, rules: Rules, change_role: Callable[[str, str], object], clock: Callable[[], float]
    ) -> None:
        self._rules = rules
        self._change_role = change_role
        self._clock = clock
        self._window = MetricsWindow(rules.window_seconds)
        self._state = PolicyState()
        self._refused_at: dict[str, float] = {}
        self._logged_at: dict[Obstacle, float] = {}

    def step(self, members: Sequence[Member], whose: str) -> None:
        """`whose` follows a worker in the log, to name its model."""
        now = self._clock()
        loads = self._window.add(now, _snapshots(members))
        failed = {member.role for member in members if member.state == "failed"}
        failed_roles = [role for role in ROLES if role in failed]
        refused = [name for name, at in self._refused_at.items() if now - at < _REFUSAL_SECONDS]
        self._state, decision = decide(
            self._rules, loads, self._state, now, failed_roles=failed_roles, refused=refused
        )
        if isinstance(decision, Blocked):
            if now - self._logged_at.get(decision.obstacle, -math.inf) >= _REPEAT_SECONDS:
                self._logged_at[decision.obstacle] = now
                logger.warning("No worker%s can move: %s", whose, decision.reason)
        elif decision is not None and not self._move(decision, whose):
            # The cool-down still applies, since a call that got no answer may yet take effect.
            self._refused_at[decision.worker] = now
            self._state = replace(self._state, moved_at=self._clock())

    def _move(self, move: Move, whose: str) -> bool:
        try:
            self._change_role(move.worker, move.role)
        except BatonError as error:
            logger.warning("Could not move %s%s to %s: %s", move.worker, whose, move.role, error)
            return False
        words = (move.worker, whose, move.role, move.reason)
        logger.info("Moved %s%s to %s: %s", *words, extra={"fields": move._asdict()})
        return True


def _snapshots(members: Sequence[Member]) -> list[WorkerSnapshot]:
    """Workers that are not ready, or do not answer, count for neither role."""
    ready = [member for member in members if member.role in ROLES and member.state == "ready"]
    scrapes = zip(ready, scrape_all(ready), strict=True)
    return [_snapshot(member, scrape) for member, scrape in scrapes if scrape is not None]


def _snapshot(member: Member, scrape: Scrape) -> WorkerSnapshot:
    ttft, itl = "baton_time_to_first_token_seconds", "baton_inter_token_latency_seconds"
    names = (f"{ttft}_count", f"{ttft}_sum", f"{itl}_count", f"{itl}_sum")
    waiting = scrape.value("baton_requests", state="waiting")
    blocks = scrape.value("baton_kv_blocks") or 1
    return WorkerSnapshot(
        member.name,
        cast(Role, member.role),
        Counters(*map(scrape.value, (*names, "baton_step_time_seconds_sum"))),
        waiting,
        running=scrape.value("baton_requests") - waiting,
        active=scrape.value("baton_kv_blocks", state="active") / blocks,
        leased=scrape.value("baton_kv_blocks", state="leased") / blocks,
        pid=member.pid,
    )
