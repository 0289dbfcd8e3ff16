"""Probes, control calls, and the end of a worker whose engine is frozen or hangs."""

import json
import stat
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from baton.runtime.fetch import fetch
from tests.support.graphs import group, running_graph
from tests.support.processes import run_module, wait_until, wait_until_gone
from tests.support.routing import Router, new_tokens
from tests.support.stalls import ENDLESS_TOKEN, SLOW_TOKEN, STALLS


def status_of(url, *request):
    try:
        return fetch(url, 5, *request)[0]
    except OSError:
        return None


def traffic(graph, name):
    samples = graph.metrics(name).samples
    return [s for s in samples if s.name.startswith("baton_") and s.name != "baton_kv_blocks"]


@pytest.mark.parametrize("name", ["prefill-0", "decode-0"])
def test_an_idle_worker_checks_itself_and_leaves_no_trace(router_graph, name):
    def checks():
        return json.loads(fetch(f"{worker.control_url}/ready", 5)[1])["health_checks"]

    router_graph.wait_until_idle()
    worker = router_graph.members()[name]
    before, seen = checks(), traffic(router_graph, name)
    wait_until(lambda: checks() >= before + 2, "two health checks")
    assert traffic(router_graph, name) == seen
    assert router_graph.metrics(name).busy() == {}
    for base in (worker.control_url, worker.metrics_url.removesuffix("/metrics")):
        assert status_of(f"{base}/live") == 200
    assert status_of(worker.metrics_url.replace("/metrics", "/health")) == 200


def test_only_the_graphs_token_clears_a_cache(router_graph):
    def cached():
        return router_graph.metrics(worker.name).value("baton_kv_blocks", state="cached")

    worker = router_graph.members()[Router(router_graph).route(new_tokens(100))[0]]
    router_graph.wait_until_idle()
    token_file = router_graph.state_dir / "graph" / "control-token"
    assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
    token = token_file.read_text()
    command = ("baton", "clear-cache", worker.name, "--state-dir", router_graph.state_dir)

    assert status_of(f"{worker.control_url}/control/clear-cache", "{}") == 401
    for base in (worker.metrics_url.removesuffix("/metrics"), router_graph.url):
        for path in ("control/clear-cache", "engine/clear-cache"):
            assert status_of(f"{base}/{path}", "{}", {"Authorization": f"Bearer {token}"}) == 404
    refused = run_module(*command, env={"BATON_CONTROL_TOKEN": "that-of-another-graph"})
    assert refused.returncode == 1
    assert refused.stderr.startswith(f"error: {worker.name} refused: the call lacks")
    assert cached() >= 3

    assert run_module(*command).returncode == 0
    assert cached() == 0
    assert token not in router_graph.output


@pytest.fixture(scope="module")
def graph(tmp_path_factory, tiny_model):
    args = STALLS | {
        "engine-freeze-seconds": 2,
        "engine-step-seconds": 3,
        "health-check-seconds": 0.5,
        "max-batch-size": 1,
    }
    workers = {
        name: group("aggregated", args | {"engine-client": client}, restart="never")
        for name, client in {"a": "child-process", "b": "in-process", "c": "child-process"}.items()
    }
    with running_graph(tmp_path_factory.mktemp("health"), tiny_model, workers) as graph:
        yield graph


def ask(graph, name, prompt, max_tokens=2):
    worker_id = graph.members()[name].worker_id
    return Router(graph).ask(prompt, max_tokens, backend_instance_id=worker_id)


def test_a_queue_longer_than_every_limit_is_no_fault(graph):
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(ask, graph, "a-0", [SLOW_TOKEN], 22) for _ in range(4)]
        assert [each.result().usage.completion_tokens for each in answers] == [22] * 4
    waits = graph.metrics("a-0").value
    bucket = "baton_queue_time_seconds_bucket"
    assert waits(bucket, le="3.0") < waits(bucket, le="+Inf")
    assert graph.members()["a-0"].state == "ready"


def test_a_step_that_never_ends_fails_its_request_and_ends_the_worker(graph):
    with pytest.raises(openai.APIStatusError):
        ask(graph, "b-0", [ENDLESS_TOKEN])
    graph.wait_for_output("b-0 exited with status 1: the engine died: a step has not ended", 20)


def test_a_frozen_engine_ends_its_worker_and_its_stream_moves_on(graph):
    stream = graph.complete([SLOW_TOKEN], max_tokens=20, stream=True, extra_body={"min_tokens": 20})
    next(stream)
    (name,) = [name for name in ("a-0", "c-0") if graph.metrics(name).busy()]
    worker, (engine,) = graph.members()[name], graph.process_of(name).children()
    engine.suspend()
    wait_until(lambda: status_of(f"{worker.control_url}/live") == 503, "a failing probe")
    assert status_of(f"{worker.control_url}/ready") != 200
    wait_until(lambda: str(worker.worker_id) not in fetch(f"{graph.url}/health", 5)[1], "its leave")
    assert list(stream)[-1].choices[0].finish_reason == "length"
    graph.wait_for_output(f"{name} exited with status 1: the engine died: it has been frozen", 20)
    wait_until_gone([engine])
