"""Whether to move a worker now, and which. A pure function, which `baton plan` runs too."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from baton.balance.pressure import Pressure, decode_pressure, prefill_pressure
from baton.balance.settings import Rules
from baton.balance.window import ROLES, Role, RoleLoad

Obstacle = Literal["both miss", "minimum", "would miss", "refused"]


@dataclass(frozen=True)
class PolicyState:
    """All that one decision hands to the next."""

    overloaded: Role | None = None
    overloaded_since: float = 0
    moved_to: Role | None = None
    moved_at: float = -math.inf


class Move(NamedTuple):
    worker: str
    role: Role
    reason: str


class Blocked(NamedTuple):
    """A role needs a worker, and cannot have one."""

    obstacle: Obstacle
    reason: str


def decide(
    rules: Rules,
    loads: Mapping[Role, RoleLoad],
    state: PolicyState,
    now: float,
    *,
    failed_roles: Collection[Role] = (),
    refused: Collection[str] = (),
) -> tuple[PolicyState, Move | Blocked | None]:
    """`failed_roles` have a worker that failed for good. `refused` names workers to pass over."""
    pressures = {role: _pressure(rules, role, loads[role], removed=0) for role in ROLES}
    below_minimum = [
        role for role in failed_roles if len(loads[role].workers) < _minimum(rules, role)
    ]
    overloaded = below_minimum or [
        role for role in ROLES if pressures[role].share > rules.high_water
    ]
    if not overloaded:
        return replace(state, overloaded=None), None
    if len(overloaded) > 1 and not below_minimum:
        causes = "; ".join(pressure.cause for pressure in pressures.values())
        return replace(state, overloaded=None), Blocked("both miss", f"both sides miss: {causes}")
    role = overloaded[0]
    if state.overloaded != role:
        state = replace(state, overloaded=role, overloaded_since=now)
    pause = rules.cool_down_seconds
    if state.moved_to != role and not below_minimum:
        pause = max(pause, rules.reverse_seconds)
    if now - state.overloaded_since < rules.patience_seconds or now - state.moved_at < pause:
        return state, None
    reason = f"{role} has fallen below min-{role}" if below_minimum else pressures[role].cause
    decision = _take_worker(rules, loads, role, reason, bool(below_minimum), refused)
    if isinstance(decision, Move):
        state = replace(state, moved_to=role, moved_at=now)
    return state, decision


def _take_worker(
    rules: Rules,
    loads: Mapping[Role, RoleLoad],
    role: Role,
    reason: str,
    force: bool,
    refused: Collection[str],
) -> Move | Blocked:
    donor: Role = "decode" if role == "prefill" else "prefill"
    workers = loads[donor].workers
    if len(workers) <= _minimum(rules, donor):
        return Blocked("minimum", f"{reason}, but {donor} is at min-{donor}")
    after = _pressure(rules, donor, loads[donor], removed=1)
    if after.share > rules.low_water and not force:
        return Blocked("would miss", f"{reason}, but after a move, {after.cause}")
    if not (candidates := [worker for worker in workers if worker.name not in refused]):
        return Blocked("refused", f"{reason}, but every {donor} worker has refused to move")
    # Its open requests will share steps with those of the new role, so the fewer the better.
    chosen = min(candidates, key=lambda worker: (worker.waiting, worker.running))
    return Move(chosen.name, role, f"{reason}; after the move, {after.cause}")


def _pressure(rules: Rules, role: Role, load: RoleLoad, removed: int) -> Pressure:
    assert rules.ttft is not None and rules.itl is not None
    if not load.workers:
        return Pressure(0, f"no {role} worker answers")
    if role == "prefill":
        return prefill_pressure(load, rules.ttft, len(load.workers) - removed)
    return decode_pressure(load, rules.itl, len(load.workers) - removed)


def _minimum(rules: Rules, role: Role) -> int:
    return rules.min_prefill if role == "prefill" else rules.min_decode
