"""Where requests go, with two workers of each role."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from baton.runtime.route_check import ROUTE_CHECK
from tests.support.graphs import http_get
from tests.support.processes import wait_until
from tests.support.routing import Router, another_frontend, new_tokens
from tests.support.stalls import SLOW_TOKEN

PREFILLS, DECODES = ("prefill-0", "prefill-1"), ("decode-0", "decode-1")


def total(graph, names, metric, **labels):
    return sum(graph.metrics(name).value(metric, **labels) for name in names)


def computed(graph, names=PREFILLS + DECODES):
    return total(graph, names, "baton_prompt_tokens_total", source="computed")


def test_conversations_stay_with_their_prefix(router_graph):
    router, before = Router(router_graph), computed(router_graph)

    def converse(parts):
        prompt, workers = [], []
        for part in parts:
            prompt += part
            workers.append(router.route(prompt)[0])
        return workers

    conversations = [[new_tokens(n) for n in (600, 50, 50, 50)] for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        routes = list(pool.map(converse, conversations))
    stayed = sum(route[turn] == route[turn - 1] for route in routes for turn in (1, 2, 3))
    assert stayed >= 0.9 * 24
    assert {route[0] for route in routes} == set(PREFILLS)
    assert 8 * 750 <= computed(router_graph) - before <= 1.15 * 8 * 750


def test_a_hot_prefix_does_not_pile_onto_one_worker(router_graph):
    router, prefix = Router(router_graph), [SLOW_TOKEN, *new_tokens(600)]
    router.ask(prefix)
    router.wait_until_it_knows(prefix)
    with ThreadPoolExecutor(32) as pool:
        routes = list(pool.map(router.route, [prefix + new_tokens(8) for _ in range(32)]))
    counts = Counter(name for route in routes for name in route)
    assert min(counts[name] for name in PREFILLS + DECODES) >= 4, counts


def test_round_robin_takes_turns_whatever_is_cached(router_graph):
    with another_frontend(router_graph, "--router-mode=round-robin") as router:
        prompt = new_tokens(200)
        used = [router.route(prompt)[0] for _ in range(6)]
    assert used in (list(PREFILLS) * 3, list(reversed(PREFILLS)) * 3)


@pytest.mark.parametrize("flag", ["--router-mode=random", "--router-kv-overlap-score-credit=0"])
def test_a_router_that_ignores_caches_spreads_one_prompt(router_graph, flag):
    with another_frontend(router_graph, flag) as router:
        prompt = new_tokens(200)
        router.ask(prompt)
        assert {router.route(prompt)[0] for _ in range(24)} == set(PREFILLS)


def test_a_short_follow_up_is_split_only_without_conditional_disaggregation(router_graph):
    def counts():
        pulled = total(router_graph, DECODES, "baton_kv_transfers_total")
        return computed(router_graph, DECODES), pulled

    flags = ("--conditional-disagg", "--conditional-disagg-tokens=100")
    with another_frontend(router_graph, *flags) as router:
        prompt = new_tokens(640)
        prefill, decode = router.route(prompt)
        assert prefill in PREFILLS, "a new prompt is split"
        wait_until(
            lambda: router.route(prompt, annotations=[ROUTE_CHECK]) == (None, decode),
            "the router to see decode's cache",
        )
        tokens, pulls = counts()
        answer = router.ask(prompt + new_tokens(40))
        assert router.workers_of(answer) == (None, decode)
        assert answer.usage.prompt_tokens_details.cached_tokens == 640
        assert counts() == (tokens + 40, pulls)
        assert router.route(prompt + new_tokens(140))[0] == prefill
    assert Router(router_graph).route(prompt + new_tokens(40))[0] == prefill


def test_the_load_that_workers_publish_reaches_the_router(router_graph):
    """Only a worker knows of blocks that another frontend's requests hold."""

    def is_refused():
        try:
            router.ask([5], annotations=[ROUTE_CHECK])
        except openai.APIStatusError as error:
            assert error.status_code in (429, 503, 529)
            return True
        return False

    def hold_blocks(name):
        pin = {"decode_worker_id": router_graph.members()[name].worker_id}
        extra = {"ignore_eos": True, "nvext": pin}
        prompt = [SLOW_TOKEN, *new_tokens(1200)]
        return router_graph.complete(prompt, max_tokens=800, stream=True, extra_body=extra)

    flags = ("--active-decode-blocks-threshold=0.05", "--enable-admin-api")
    with another_frontend(router_graph, *flags) as router:
        assert "thresholds" in http_get(f"{router.url}/busy_threshold")
        with hold_blocks("decode-0"), hold_blocks("decode-1"):
            wait_until(is_refused, "a refusal")
        wait_until(lambda: not is_refused(), "an answer")
    router_graph.wait_until_idle()
