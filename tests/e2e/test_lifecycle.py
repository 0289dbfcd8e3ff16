"""How a graph stops, and what it does when one of its processes does."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support.graphs import ENDLESS, READY, Served, running_graph, split, unsplit
from tests.support.processes import wait_until, wait_until_gone
from tests.support.slow_tokens import SLOW


def test_sigterm_finishes_open_streams_and_leaves_nothing(tmp_path, tiny_model):
    with running_graph(tmp_path, tiny_model, split(SLOW), env={"BATON_API_KEY": "k"}) as graph:
        assert graph.is_split(), "the ready line came too early"
        family = graph.family()
        options = ENDLESS | {"max_tokens": 150, "stream_options": {"include_usage": True}}
        stream = graph.complete("hi", **options)
        next(stream)
        graph.process.terminate()
        graph.wait_for_state("decode-0", "draining")
        *_, finish, last = stream
        assert (finish.choices[0].finish_reason, last.usage.completion_tokens) == ("length", 150)
        assert graph.wait() == 0
        wait_until_gone(family)
        assert "Traceback" not in graph.output


@pytest.fixture
def graph(tmp_path, tiny_model):
    with running_graph(tmp_path, tiny_model, split({"kv-block-size": 32})) as running:
        yield running


def test_a_killed_process_comes_back_and_is_not_waited_for(graph):
    prefill = graph.process_of("prefill-0")
    family = [prefill, *prefill.children()]
    prefill.kill()
    graph.wait_for_output("Restarting in 0.5 s: prefill-0 was killed by signal 9")
    wait_until(lambda: graph.members()["prefill-0"].pid not in (None, prefill.pid), "a restart")
    assert not graph.is_split(), "decode answers alone"
    wait_until_gone(family)

    frontend, gateway = graph.process_of("frontend"), graph.process_of("frontend-gateway")
    frontend.kill()
    graph.wait_for_output("frontend was killed")
    for name in ("frontend", "prefill-0"):
        graph.wait_for_state(name, "ready")
    wait_until(graph.splits_again, "a split request")

    assert graph.process_of("frontend-gateway") == gateway, "it outlives its frontend"
    gateway.kill()
    graph.wait_for_output("frontend-gateway was killed")
    graph.wait_for_state("frontend-gateway", "ready")
    assert graph.is_split()


def test_sigkill_leaves_nothing_and_the_directory_serves_again(graph, tmp_path, tiny_model):
    family = graph.family()
    graph.stop(signal.SIGKILL)
    wait_until_gone(family)
    # A process whose main thread is gone can hold its lock until its last thread is.
    wait_until(lambda: graph.members() == {}, "no process to be listed")
    # Dynamo would reject workers with another block size if the dead ones were still listed.
    with running_graph(tmp_path, tiny_model, split({"kv-block-size": 16})) as second:
        assert all(second.is_split() for _ in range(4))
        assert "Rejected" not in second.output


def test_a_draining_prefill_worker_waits_until_its_blocks_are_pulled(graph):
    graph.wait_until_idle()
    before = graph.metrics("decode-0").value("baton_kv_transfers_total", outcome="ok")
    (decode_engine,) = graph.process_of("decode-0").children()
    decode_engine.suspend()
    with ThreadPoolExecutor() as pool:
        options = {"max_tokens": 4, "extra_body": {"ignore_eos": True}}
        answer = pool.submit(graph.complete, "hi", **options)
        try:
            wait_until(lambda: "leased" in graph.metrics("prefill-0").busy(), "a lease")
            prefill = graph.process_of("prefill-0")
            prefill.terminate()
            with pytest.raises(psutil.TimeoutExpired):
                prefill.wait(2)
        finally:
            decode_engine.resume()
    assert answer.result().usage.completion_tokens == 4
    pulled = graph.metrics("decode-0").value("baton_kv_transfers_total", outcome="ok")
    assert pulled == before + 1
    graph.wait_for_output("prefill-0 exited with status 0", seconds=15)


def test_a_dead_engine_is_an_error_for_its_client_and_ends_only_its_worker(tmp_path, tiny_model):
    with running_graph(tmp_path, tiny_model, unsplit(SLOW, restart="never")) as graph:
        stream = graph.complete("hi", **ENDLESS)
        next(stream)
        graph.process_of("worker-0").children()[0].kill()
        with pytest.raises(openai.APIError):
            list(stream)
        graph.wait_for_output("worker-0 exited with status 1: the engine died")
        graph.wait_for_state("worker-0", "failed")
        assert graph.members()["frontend"].state == "ready"
        assert graph.stop() == 0


def test_a_stream_that_outlasts_the_drain_moves_to_another_worker(tmp_path, tiny_model):
    workers = unsplit(SLOW | {"drain-seconds": 1}, replicas=2)
    with running_graph(tmp_path, tiny_model, workers) as graph:
        # Plain letters, so that the text does not depend on where the stream was cut.
        letters = {"ignore_eos": True, "allowed_token_ids": list(range(70, 90))}
        options = {"max_tokens": 120, "extra_body": letters}
        stream = graph.complete("hi", stream=True, **options)
        text = next(stream).choices[0].text
        (name,) = [name for name in ("worker-0", "worker-1") if graph.metrics(name).busy()]
        graph.process_of(name).terminate()
        text += "".join(chunk.choices[0].text for chunk in stream)
        graph.wait_for_output(f"{name} exited with status 0")
        assert "Out of time to drain" in graph.output
        assert text == graph.complete("hi", **options).choices[0].text


def test_a_frozen_engine_does_not_keep_its_worker_from_stopping(tmp_path, tiny_model):
    with Served(tmp_path, tiny_model, "--drain-seconds=2", "--max-model-len", 64) as graph:
        graph.wait_for_output(READY, seconds=240)
        assert "with 1 aggregated worker" in graph.output
        assert "a context of 64 tokens" in graph.output
        worker = graph.process_of("worker-0")
        worker.children()[0].suspend()
        worker.terminate()
        graph.wait_for_output("worker-0 exited with status 0", seconds=15)
