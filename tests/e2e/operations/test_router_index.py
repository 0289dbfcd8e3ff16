"""What the router believes of each cache, against what the worker then finds in it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.graphs import running_graph, unsplit
from tests.support.processes import run_module, wait_until
from tests.support.routing import Router, new_tokens

BLOCK, POOL = 16, 40
WORKERS = ("worker-0", "worker-1")


@pytest.fixture(scope="module")
def graph(tmp_path_factory, tiny_model):
    args = {"kv-block-size": BLOCK, "num-kv-blocks": POOL, "health-check-seconds": 0}
    with running_graph(
        tmp_path_factory.mktemp("index"), tiny_model, unsplit(args, replicas=2)
    ) as g:
        yield g
        rejected = [
            sample
            for sample in Router(g).metrics().samples
            if "kv_cache_events_applied" in sample.name and sample.labels["status"] != "ok"
        ]
        assert rejected and not any(sample.value for sample in rejected)


def new_prompt(blocks):
    return new_tokens(blocks * BLOCK + 1)


def ask(graph, name, prompt, max_tokens=1):
    """The blocks that the worker found."""
    pin = {"backend_instance_id": graph.members()[name].worker_id}
    usage = Router(graph).ask(prompt, max_tokens, **pin).usage
    return usage.prompt_tokens_details.cached_tokens // BLOCK


def believed(graph, name, prompts):
    router, pin = Router(graph), {"backend_instance_id": graph.members()[name].worker_id}
    return [
        round(router.expected_hit_rate(prompt, **pin) * -(-len(prompt) // BLOCK))
        for prompt in prompts
    ]


def cached_blocks(graph, name):
    return graph.metrics(name).value("baton_kv_blocks", state="cached")


def clear(graph, *names):
    result = run_module("baton", "clear-cache", *names, "--state-dir", graph.state_dir)
    assert result.returncode == 0, result.stderr
    return result.stdout


def wait_for_belief(graph, name, prompts, blocks):
    wait_until(
        lambda: believed(graph, name, prompts) == blocks,
        lambda: f"a belief of {blocks}, not {believed(graph, name, prompts)}",
    )


def test_after_eviction(graph):
    clear(graph)
    prompts = [new_prompt(12) for _ in range(9)]
    for prompt in prompts:
        ask(graph, "worker-0", prompt)
    # One block of the pool holds a prompt's last token, and a prefix goes from its tail.
    held = [0] * 5 + [3, 12, 12, 12]
    assert cached_blocks(graph, "worker-0") == sum(held)
    wait_for_belief(graph, "worker-0", prompts, held)
    assert believed(graph, "worker-1", prompts) == [0] * 9
    assert [ask(graph, "worker-0", prompt) for prompt in reversed(prompts)] == held[::-1]
    assert graph.metrics("worker-0").value("baton_kv_evicted_blocks_total") >= 9 * 12 - sum(held)


def test_after_preemption(graph):
    def preemptions():
        return graph.metrics("worker-1").value("baton_preemptions_total")

    before, prompts = preemptions(), [new_prompt(8) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda prompt: ask(graph, "worker-1", prompt, 250), prompts))
    assert preemptions() > before
    # Events come in order, so once the router knows of this block it has had all the others.
    ask(graph, "worker-1", marker := new_prompt(1))
    wait_for_belief(graph, "worker-1", [marker], [1])
    beliefs = believed(graph, "worker-1", prompts)
    assert any(beliefs) and not all(beliefs)
    # A look at the pool evicts, so the best known goes first, and each gets a fresh belief.
    for _, prompt in sorted(zip(beliefs, prompts, strict=True), reverse=True):
        (belief,) = believed(graph, "worker-1", [prompt])
        assert ask(graph, "worker-1", prompt) == belief
        wait_for_belief(graph, "worker-1", [prompt], [8])


def test_after_clearing_one_of_two_workers_that_hold_a_prefix(graph):
    clear(graph, "worker")
    short = new_prompt(4)
    long = short[:-1] + new_prompt(6)
    for name in WORKERS:  # the second event names its parent by a hash that both must share
        assert [ask(graph, name, short), ask(graph, name, long)] == [0, 4]
        wait_for_belief(graph, name, [long], [10])
    assert clear(graph, "worker-0") == "worker-0: cleared 10 blocks\n"
    assert cached_blocks(graph, "worker-0") == 0
    wait_for_belief(graph, "worker-0", [long], [0])
    assert {Router(graph).route(long)[1] for _ in range(6)} == {"worker-1"}
    assert [ask(graph, name, long) for name in WORKERS] == [0, 10]


def test_after_a_worker_and_then_the_frontend_restart(graph):
    def restart(name):
        (old := graph.process_of(name)).kill()
        wait_until(lambda: graph.members()[name].pid not in (None, old.pid), "a new process")
        graph.wait_for_state(name, "ready")

    clear(graph)
    shared, only_first, later = prompts = [new_prompt(blocks) for blocks in (5, 6, 7)]
    for name, prompt in (("worker-0", shared), ("worker-1", shared), ("worker-0", only_first)):
        ask(graph, name, prompt)
    restart("worker-0")
    Router(graph).wait_for_workers()
    assert believed(graph, "worker-0", prompts) == [0, 0, 0]
    assert Router(graph).expected_hit_rate(only_first) == 0, "the dead worker is forgotten"
    assert [ask(graph, "worker-0", prompt) for prompt in (shared, later)] == [0, 0]
    wait_for_belief(graph, "worker-0", prompts, [5, 0, 7])

    restart("frontend")
    Router(graph).wait_for_workers()
    for name, held in {"worker-0": [5, 0, 7], "worker-1": [5, 0, 0]}.items():
        wait_for_belief(graph, name, prompts, held)
        assert [ask(graph, name, prompt) for prompt in prompts] == held
        wait_for_belief(graph, name, prompts, [5, 6, 7])


def test_a_prefix_in_the_host_cache_draws_its_requests_until_it_is_cleared(tmp_path, tiny_model):
    args = {"kv-block-size": BLOCK, "num-kv-blocks": POOL, "host-cache-gb": 0.01}
    with running_graph(tmp_path, tiny_model, unsplit(args, replicas=2)) as graph:
        prompts = [new_prompt(12) for _ in range(9)]
        for prompt in prompts:
            ask(graph, "worker-1", prompt)
        wait_for_belief(graph, "worker-1", prompts, [12] * 9)
        router = Router(graph)
        for prompt in prompts[:4]:
            answer = router.ask(prompt)
            assert router.workers_of(answer)[-1] == "worker-1"
            assert answer.usage.prompt_tokens_details.cached_tokens == 12 * BLOCK
        metrics = graph.metrics("worker-1")
        assert metrics.value("baton_kv_host_blocks_total", direction="loaded") == 4 * 12
        assert metrics.value("baton_prompt_tokens_total", source="cached") == 4 * 12 * BLOCK
        clear(graph)
        wait_for_belief(graph, "worker-1", prompts, [0] * 9)
        assert ask(graph, "worker-1", prompts[5]) == 0
