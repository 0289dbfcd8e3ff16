"""Whether to move a worker now, and which. A pure function, which `baton plan` runs too."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from baton.balance.pressure import Strain, decode_strain, prefill_strain
from baton.balance.settings import Rules
from baton.balance.window import ROLES, Role, Side

Obstacle = Literal["both miss", "minimum", "would miss", "refused"]


@dataclass(frozen=True)
class Memory:
    """All that one decision hands to the next."""

    missing: Role | None = None
    missing_since: float = 0
    moved_to: Role | None = None
    moved_at: float = -math.inf


class Move(NamedTuple):
    worker: str
    role: Role
    reason: str


class Stuck(NamedTuple):
    """A side needs a worker, and cannot have one."""

    obstacle: Obstacle
    reason: str


def decide(
    rules: Rules,
    sides: Mapping[Role, Side],
    memory: Memory,
    now: float,
    *,
    lost: Collection[Role] = (),
    unwilling: Collection[str] = (),
) -> tuple[Memory, Move | Stuck | None]:
    """`lost` are the roles of workers that have failed for good; `unwilling` ones have refused."""
    strains = {role: _strain(rules, role, sides[role], 0) for role in ROLES}
    short = [role for role in lost if len(sides[role].workers) < _minimum(rules, role)]
    missing = short or [role for role in ROLES if strains[role].share > rules.high_water]
    if not missing:
        return replace(memory, missing=None), None
    if len(missing) > 1 and not short:
        causes = "; ".join(strain.cause for strain in strains.values())
        return replace(memory, missing=None), Stuck("both miss", f"both sides miss: {causes}")
    role = missing[0]
    if memory.missing != role:
        memory = replace(memory, missing=role, missing_since=now)
    pause = rules.cool_down_seconds
    if memory.moved_to != role and not short:
        pause = max(pause, rules.reverse_seconds)
    if now - memory.missing_since < rules.patience_seconds or now - memory.moved_at < pause:
        return memory, None
    need = f"{role} has fallen below min-{role}" if short else strains[role].cause
    verdict = _take_worker(rules, sides, role, need, bool(short), unwilling)
    if isinstance(verdict, Move):
        memory = replace(memory, moved_to=role, moved_at=now)
    return memory, verdict


def _take_worker(
    rules: Rules,
    sides: Mapping[Role, Side],
    role: Role,
    need: str,
    at_any_cost: bool,
    unwilling: Collection[str],
) -> Move | Stuck:
    donor: Role = "decode" if role == "prefill" else "prefill"
    workers = sides[donor].workers
    if len(workers) <= _minimum(rules, donor):
        return Stuck("minimum", f"{need}, but {donor} is at min-{donor}")
    after = _strain(rules, donor, sides[donor], 1)
    if after.share > rules.low_water and not at_any_cost:
        return Stuck("would miss", f"{need}, but after a move, {after.cause}")
    if not (willing := [each for each in workers if each.name not in unwilling]):
        return Stuck("refused", f"{need}, but every {donor} worker has refused to move")
    # Its open requests will share steps with those of the new role, so the fewer the better.
    chosen = min(willing, key=lambda each: (each.waiting, each.running))
    return Move(chosen.name, role, f"{need}; after the move, {after.cause}")


def _strain(rules: Rules, role: Role, side: Side, fewer: int) -> Strain:
    assert rules.ttft is not None and rules.itl is not None
    if not side.workers:
        return Strain(0, f"no {role} worker answers")
    if role == "prefill":
        return prefill_strain(side, rules.ttft, len(side.workers) - fewer)
    return decode_strain(side, rules.itl, len(side.workers) - fewer)


def _minimum(rules: Rules, role: Role) -> int:
    return rules.min_prefill if role == "prefill" else rules.min_decode
