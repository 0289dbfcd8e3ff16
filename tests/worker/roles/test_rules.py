import pytest
from msgspec.structs import replace

from baton.worker.roles.profile import WorkerProfile
from baton.worker.roles.rules import change_problem, endpoint_for, first_endpoint, strands_prefills


def at(component):
    return f"ns.{component}.generate"


def worker(role, component=None, state="ready", **card):
    endpoint = at(component or {"decode": "backend"}.get(role, role))
    card = {"role": role, "max_seq_len": 64, "serving alone": role == "decode"} | card
    return WorkerProfile("m", endpoint, role, {}, card, state, role in ("decode", "aggregated"))


@pytest.mark.parametrize(
    ("role", "own", "peers", "component"),
    [
        ("decode", {"prefill": "prefill"}, [], "backend"),
        ("decode", {"prefill": "prefill"}, [worker("decode", "mine")], "mine"),
        ("decode", {"prefill": "prefill"}, [worker("aggregated", "backend")], "decode"),
        ("decode", {"backend": "aggregated"}, [], "decode"),
        ("aggregated", {"backend": "decode"}, [worker("decode")], "aggregated"),
        ("aggregated", {"backend": "aggregated", "prefill": "prefill"}, [], "backend"),
        ("prefill", {"prefill": "decode"}, [], "baton-prefill"),
    ],
)
def test_an_endpoint_has_one_role_and_is_that_of_the_peers(role, own, peers, component):
    assert endpoint_for(role, {at(name): held for name, held in own.items()}, peers) == at(
        component
    )


@pytest.mark.parametrize(
    ("role", "peer", "component"),
    [
        ("decode", worker("decode"), "backend"),
        ("decode", worker("decode", "decode"), "decode"),
        ("decode", worker("aggregated", "backend"), "decode"),
        ("aggregated", worker("decode"), "aggregated"),
        ("aggregated", worker("aggregated", "other"), "backend"),
    ],
)
def test_a_worker_that_starts_after_changes_finds_its_place(role, peer, component):
    assert first_endpoint(worker(role, "backend"), [peer]) == at(component)


@pytest.mark.parametrize("role", ["decode", "aggregated"])
def test_the_last_worker_that_can_decode_stays_one(role):
    old, new = worker(role), worker("prefill")
    silent = replace(worker("decode"), answers=False)
    useless = [worker("prefill"), worker("encode"), worker("decode", state="starting"), silent]
    assert "last worker that can decode" in change_problem(old, new, useless)
    assert change_problem(old, new, [worker("aggregated")]) is None
    assert change_problem(worker("decode"), worker("aggregated"), []) is None


def test_the_last_prefill_worker_stays_only_if_decode_cannot_do_without():
    old, new = worker("prefill"), worker("aggregated")
    dependent = worker("decode", **{"serving alone": False})
    assert "no prefill worker" in change_problem(old, new, [dependent])
    assert change_problem(old, new, [dependent, worker("prefill")]) is None
    assert change_problem(old, new, [worker("decode")]) is None


def test_only_the_last_decode_worker_strands_prefill_workers():
    assert strands_prefills("decode", "aggregated", [worker("prefill")])
    assert strands_prefills("decode", "prefill", [worker("aggregated")])
    assert not strands_prefills("decode", "aggregated", [worker("prefill"), worker("decode")])
    assert not strands_prefills("decode", "aggregated", [])
    assert not strands_prefills("aggregated", "prefill", [worker("aggregated")])


def test_a_change_that_dynamo_would_not_route_to_is_refused():
    old, peers = worker("prefill"), [worker("decode")]
    problem = change_problem(old, worker("decode", max_seq_len=32), peers)
    assert "max_seq_len is 32 here and 64 there" in problem
    assert at("backend") in change_problem(old, worker("decode", "decode"), peers)
