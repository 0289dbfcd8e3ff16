from dataclasses import replace

import pytest

from baton.balance.policy import Blocked, Move, PolicyState, decide
from baton.balance.settings import BalanceSettings, Rules
from baton.balance.window import Counters, RoleLoad, WorkerSnapshot
from baton.errors import BatonError
from baton.settings.schema.flags import parse

RULES = Rules(ttft=1000, itl=50, patience_seconds=2, cool_down_seconds=5, reverse_seconds=30)


def prefill(count=3, ms=100, busy=0.2, waiting=0, leased=0):
    workers = [
        WorkerSnapshot(f"p{n}", "prefill", Counters(), waiting=waiting, leased=leased)
        for n in range(count)
    ]
    return RoleLoad(tuple(workers), ms / 1e3, busy * count, tokens_per_second=10 * busy * count)


def decode(count=3, ms=10, running=20, waiting=0, pool=0.1, left=0):
    workers = [
        WorkerSnapshot(
            f"d{n}", "decode", Counters(), waiting=waiting, running=running - n, active=pool
        )
        for n in range(count)
    ]
    return RoleLoad(
        tuple(workers), ms / 1e3, count, tokens_per_second=1000, kv_usage_on_prefill=left
    )


SLOW_PREFILL, SLOW_DECODE = prefill(ms=1500, busy=1), decode(ms=70)


def decisions(timeline, rules=RULES, **more):
    """By second, for a list of (prefill, decode) sides."""
    state, found = PolicyState(), {}
    for now, (first, second) in enumerate(timeline):
        state, decision = decide(rules, {"prefill": first, "decode": second}, state, now, **more)
        if decision:
            found[now] = decision
    return found


def settled(first, second, rules=RULES, **more):
    return decisions([(first, second)] * 3, rules, **more).get(2)


@pytest.mark.parametrize(
    ("first", "second", "worker", "role", "reason"),
    [
        (SLOW_PREFILL, decode(), "d2", "prefill", "first tokens take 1,500 ms of 1,000"),
        (prefill(busy=1, waiting=20), decode(), "d2", "prefill", "2,000 ms of 1,000, with 60"),
        (prefill(), SLOW_DECODE, "p0", "decode", "tokens are 70.0 ms apart of 50"),
        (prefill(), decode(ms=20, waiting=38), "p0", "decode", "60.0 ms apart of 50, with 114"),
        (prefill(), decode(pool=0.95), "p0", "decode", "95% of decode's KV cache"),
        # Prefill is slow only because decode has no room to pull.
        (prefill(ms=9000, waiting=9, leased=0.9), SLOW_DECODE, "p0", "decode", "decode to pull"),
    ],
)
def test_the_least_busy_worker_moves_to_the_side_that_misses(first, second, worker, role, reason):
    move = settled(first, second)
    assert (move.worker, move.role) == (worker, role)
    assert reason in move.reason


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (prefill(ms=790, busy=1), decode(ms=39)),
        (prefill(ms=5000, busy=0.1), decode()),  # long prompts, and no queue
        (prefill(), decode(count=1, ms=500, running=1)),  # one stream cannot be shared out
        (prefill(count=0), decode()),
        (prefill(), decode(count=0)),
    ],
)
def test_nothing_moves_where_a_worker_would_not_help(first, second):
    assert not decisions([(first, second)] * 60)


@pytest.mark.parametrize(
    ("first", "second", "rules", "obstacle"),
    [
        (SLOW_PREFILL, SLOW_DECODE, RULES, "both miss"),
        (SLOW_PREFILL, decode(ms=25), RULES, "would miss"),
        (SLOW_PREFILL, decode(pool=0.5), RULES, "would miss"),
        (SLOW_PREFILL, decode(ms=15, left=0.3), RULES, "would miss"),
        (prefill(busy=0.65), SLOW_DECODE, RULES, "would miss"),
        (prefill(ms=500, busy=0.5), SLOW_DECODE, RULES, "would miss"),
        (SLOW_PREFILL, decode(count=1), RULES, "minimum"),
        (SLOW_PREFILL, decode(), replace(RULES, min_decode=3), "minimum"),
        (prefill(), SLOW_DECODE, replace(RULES, min_prefill=3), "minimum"),
    ],
)
def test_a_side_keeps_the_workers_that_it_needs(first, second, rules, obstacle):
    found = decisions([(first, second)] * 60, rules).values()
    assert {(type(decision), decision[0]) for decision in found} == {(Blocked, obstacle)}


def test_a_short_miss_moves_nothing():
    assert not decisions(([(SLOW_PREFILL, decode())] * 2 + [(prefill(), decode())]) * 20)


def test_moves_are_a_cool_down_apart_and_a_reversal_waits_longer():
    found = decisions([(SLOW_PREFILL, decode())] * 13 + [(prefill(), SLOW_DECODE)] * 35)
    roles = {now: move.role for now, move in found.items()}
    assert roles == {2: "prefill", 7: "prefill", 12: "prefill", 42: "decode", 47: "decode"}


def test_workers_that_refused_are_passed_over():
    assert settled(SLOW_PREFILL, decode(), refused={"d2"}).worker == "d1"
    assert settled(SLOW_PREFILL, decode(), refused={"d0", "d1", "d2"}).obstacle == "refused"


def test_a_side_that_lost_its_last_worker_gets_one_at_any_cost():
    move = settled(SLOW_PREFILL, decode(count=0), failed_roles=["decode"])
    assert isinstance(move, Move)
    assert (move.role, "below min-decode" in move.reason) == ("decode", True)
    assert settled(prefill(), decode(count=1), failed_roles=["decode"]) is None


def test_limits_are_written_as_for_bench():
    settings = parse(BalanceSettings, ["--ttft=1.5s", "--itl=40"], {})
    assert (settings.ttft, settings.itl) == (1500, 40)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--itl=", "needs both limits"),
        ("--itl=soon", "expected a time such as 500ms"),
        ("--itl=0", "above 0"),
        ("--itl=9 --min-decode=0", "at least 1"),
        ("--itl=9 --low-water=0.9", "below high-water"),
        ("--itl=9 --interval-seconds=60", "at least interval-seconds"),
    ],
)
def test_bad_settings_are_refused(flag, message):
    with pytest.raises(BatonError, match=message):
        parse(BalanceSettings, ["--ttft=2s", *flag.split()], {})
