"""Workers change their roles in a running graph."""

import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.errors import BatonError
from tests.support.graphs import LETTERS
from tests.support.processes import run_module, wait_until
from tests.support.replies import ask
from tests.support.roles import START, give, restore, roles_of, some_cases, three_workers, traffic
from tests.support.routing import Router, new_tokens
from tests.support.stalls import SLOW_TOKEN, STALLS

POOL = 256


@pytest.fixture(scope="module")
def started(tmp_path_factory, tiny_model):
    args = STALLS | {"num-kv-blocks": POOL}
    with three_workers(tmp_path_factory.mktemp("roles"), tiny_model, args) as graph:
        yield graph


@pytest.fixture
def graph(started):
    yield started
    restore(started)
    started.wait_until_idle()


def baton(graph, *arguments):
    return run_module("baton", *arguments, "--state-dir", graph.state_dir)


def total(graph, name, **labels):
    return sum(graph.metrics(worker).value(name, **labels) for worker in START)


def test_twenty_changes_under_load_fail_no_request_change_no_answer_and_leak_no_block(graph):
    cases = some_cases(24)
    expected = [ask(graph, **case) for case in cases]
    pids = {name: member.pid for name, member in graph.members().items()}
    circle = [("decode-1", "prefill"), ("prefill-0", "decode"), ("decode-0", "prefill")]
    circle += [("decode-1", "decode"), ("prefill-0", "prefill"), ("decode-0", "decode")]
    with traffic(graph, cases) as outcomes:
        for name, role in (circle * 4)[:20]:
            assert give(graph, name, role).previous != role
            assert roles_of(graph)[name] == role
            enough = len(outcomes) + 4
            wait_until(lambda enough=enough: len(outcomes) >= enough, "more answers")
    assert [(index, got) for index, got in outcomes if got != expected[index]] == []
    graph.wait_until_idle()
    assert total(graph, "baton_kv_blocks") == 3 * POOL
    assert total(graph, "baton_kv_expired_leases_total") == 0
    assert total(graph, "baton_kv_transfers_total", outcome="recomputed") == 0
    assert {name: member.pid for name, member in graph.members().items()} == pids


def test_the_command_and_what_shows_the_role(graph):
    changed = baton(graph, "role", "decode-1", "aggregated")
    assert changed.stdout.startswith("decode-1: decode -> aggregated in "), changed.stderr
    assert baton(graph, "role", "decode-1", "aggregated").stdout == "decode-1: already aggregated\n"
    for command in (["ps"], ["top", "--once"]):
        rows = [line.split()[:2] for line in baton(graph, *command).stdout.splitlines()]
        assert ["decode-1", "aggregated"] in rows
    samples = graph.metrics("decode-1").samples
    assert [each.labels["role"] for each in samples if each.name == "baton_role"] == ["aggregated"]
    wait_until(lambda: Router(graph).route([5, 6])[1] == "decode-1", "a request to reach it")
    for name, role, cause in (("frontend", "decode", "no worker"), ("decode-0", [], "one of")):
        with pytest.raises(BatonError, match=cause):
            give(graph, name, role)


def test_only_the_control_port_takes_the_call_and_only_with_the_token(graph):
    worker = graph.members()["decode-1"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    metrics = worker.metrics_url.removesuffix("/metrics")
    for url, status in ((graph.url, 404), (metrics, 404), (worker.control_url, 401)):
        with pytest.raises(urllib.error.HTTPError) as refused:
            direct.open(f"{url}/control/role", b'{"role": "prefill"}', timeout=10)
        assert refused.value.code == status
    assert roles_of(graph) == START


def test_the_router_learns_the_cache_as_it_is_each_time_a_role_is_taken(graph):
    router, worker_id = Router(graph), graph.members()["decode-1"].worker_id
    prompts = []
    for _ in range(2):
        assert baton(graph, "clear-cache").returncode == 0
        prompts.append(new_tokens(4 * 32))
        router.ask([*prompts[-1], 5], decode_worker_id=worker_id)
        assert baton(graph, "clear-cache", "prefill-0").returncode == 0
        give(graph, "decode-1", "prefill")
        wait_until(
            lambda: router.expected_hit_rate(prompts[-1], prefill_worker_id=worker_id) == 1,
            "the prefill router to know what a decode worker cached",
        )
        assert not any(router.expected_hit_rate(gone) for gone in prompts[:-1])
        answer = router.ask([*prompts[-1], 6])
        assert router.workers_of(answer)[0] == "decode-1"
        assert answer.usage.prompt_tokens_details.cached_tokens == 4 * 32
        give(graph, "decode-1", "decode")


def test_a_stream_outlasts_its_workers_role(graph):
    pin = {"nvext": {"decode_worker_id": graph.members()["decode-1"].worker_id}}
    case = {"prompt": [SLOW_TOKEN, 9], "max_tokens": 30, "n": 1, "stream": True, **pin}
    case["guided_regex"] = "[a-z]{99}"  # so it cannot migrate
    open_after = []

    def change():
        if not open_after:
            give(graph, "decode-1", "prefill")
            open_after.append(graph.metrics("decode-1").busy())

    assert len(ask(graph, **case, on_chunk=change).text) == 30
    assert open_after[0]["running"] == 1


def during_prefill(graph, change, **pins):
    """A request that cannot migrate is answered, though `change` comes during its prefill."""
    case = {"prompt": [SLOW_TOKEN, *new_tokens(70)], "max_tokens": 2, **LETTERS}
    case |= {"n": 20, "temperature": 1, "seed": 1}  # each choice's first token takes its time
    pins = {f"{role}_worker_id": graph.members()[name].worker_id for role, name in pins.items()}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask, graph, **case, nvext=pins)
        wait_until(lambda: any(graph.metrics(name).busy() for name in START), "its prefill")
        change()
    assert [said.finish for said in reply.result().choices] == ["length"] * 20
    return reply.result().choices[0], case


def test_one_worker_computes_a_prompt_as_prefill_and_goes_on_with_it_as_decode(graph):
    give(graph, "decode-1", "prefill")
    before = graph.metrics("decode-1").value("baton_kv_transfers_total", outcome="ok")
    pins = {"prefill": "decode-1", "decode": "decode-1"}
    first, case = during_prefill(graph, lambda: give(graph, "decode-1", "decode"), **pins)
    assert graph.metrics("decode-1").value("baton_kv_transfers_total", outcome="ok") == before + 1
    assert ask(graph, **case | {"n": 1}).choices == [first]


def test_the_last_decode_worker_waits_for_the_requests_in_prefill(graph):
    give(graph, "decode-1", "prefill")
    during_prefill(graph, lambda: give(graph, "decode-0", "aggregated"), prefill="prefill-0")
    assert Router(graph).route([5, 6])[1] == "decode-0"
    give(graph, "decode-0", "decode")
    Router(graph).wait_for_workers()  # both prefill workers are back


def test_the_last_prefill_worker_leaves_under_load_and_returns(graph):
    cases = some_cases(6)
    expected = [ask(graph, **case) for case in cases]
    with traffic(graph, cases) as outcomes:
        give(graph, "prefill-0", "decode")
    assert outcomes and [got for index, got in outcomes if got != expected[index]] == []
    assert not graph.is_split()
    give(graph, "prefill-0", "prefill")
    assert graph.is_split()


def test_of_two_racing_changes_that_would_leave_nobody_to_decode_one_is_refused(graph):
    for _ in range(2):
        with ThreadPoolExecutor(2) as pool:
            calls = {name: pool.submit(give, graph, name, "prefill") for name in list(START)[1:]}
        (kept,) = [name for name, call in calls.items() if call.exception()]
        assert "last worker that can decode" in str(calls[kept].exception())
        assert Router(graph).route([5, 6])[1] == kept
        restore(graph)
