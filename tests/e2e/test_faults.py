"""Single faults at a chosen moment. tests/chaos mixes them at random."""

import contextlib
import itertools
import json
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.support.graphs import LETTERS, group, running_graph, split, unsplit
from tests.support.processes import ROOT, wait_until
from tests.support.replies import ask
from tests.support.slow_tokens import SLOW
from tests.support.tiny_models import EOS_TOKEN_ID

STORY = {"prompt": "x" * 70, "max_tokens": 60, "stream": True, "logprobs": 1, **LETTERS}
PENALIZED = STORY | {"temperature": 1, "seed": 1, "frequency_penalty": 2, "presence_penalty": 2}


@pytest.fixture(scope="module")
def started(tmp_path_factory, tiny_model):
    workers = split(SLOW, restart="always") | {"decode": group("decode", SLOW, replicas=2)}
    env = {"PYTHONPATH": f"{ROOT}:{ROOT}/tests/support/late_death"}
    env["BATON_RETRY_SECONDS"] = 90  # on busy cores, a process takes long to start again
    with running_graph(tmp_path_factory.mktemp("faults"), tiny_model, workers, env=env) as graph:
        yield graph


@pytest.fixture
def graph(started):
    """Whole again, whatever the last test killed."""
    for name in ("frontend", "prefill-0", "decode-0", "decode-1"):
        started.wait_for_state(name, "ready")
    wait_until(started.splits_again, "a split request")
    return started


def kill(graph, name):
    victim = graph.process_of(name)
    victim.kill()
    wait_until(lambda: graph.members()[name].pid != victim.pid, f"the death of {name} to be seen")


def busy_worker(graph, *names):
    return next(name for name in names if "running" in graph.metrics(name).busy())


def at_chunk(number, action):
    chunks = itertools.count()
    return lambda: next(chunks) == number and action()


def test_a_stream_survives_its_decode_worker_with_its_penalties_and_usage(graph):
    salts = [uuid.uuid4().hex for _ in "12"]
    expected = ask(graph, **PENALIZED, cache_salt=salts[0])
    strike = at_chunk(20, lambda: kill(graph, busy_worker(graph, "decode-0", "decode-1")))
    reply = ask(graph, **PENALIZED, cache_salt=salts[1], on_chunk=strike)
    assert reply == expected
    assert (reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens) == (70, 60, 0)


def test_a_migrated_stream_ends_with_the_logprobs_of_the_clients_prompt(graph):
    def prompt_logprobs(on_chunk):
        fields = LETTERS | {"prompt_logprobs": 0, "nvext": {"extra_fields": ["prompt_logprobs"]}}
        chunks = []
        for chunk in graph.complete(STORY["prompt"], max_tokens=40, stream=True, extra_body=fields):
            chunks.append(chunk)
            on_chunk()
        _, *positions = chunks[-1].nvext["prompt_logprobs"]
        return [entry["logprob"] for position in positions for entry in position.values()]

    expected = prompt_logprobs(lambda: None)
    strike = at_chunk(5, lambda: kill(graph, busy_worker(graph, "decode-0", "decode-1")))
    assert len(expected) == 69 and prompt_logprobs(strike) == pytest.approx(expected, abs=1e-4)


ENDINGS = {
    "length": {},
    "first token": {"allowed_token_ids": [EOS_TOKEN_ID]},
    "end token": {
        "min_tokens": 2,
        "allowed_token_ids": [EOS_TOKEN_ID, 70],
        "logit_bias": {EOS_TOKEN_ID: 100},
    },
    "full context": {"prompt": "x" * 2044},
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_worker_that_is_lost_after_the_last_token_changes_nothing(graph, ending):
    fields, retry = STORY | {"max_tokens": 4} | ENDINGS[ending], "migration retry scheduled"
    retries = graph.output.count(retry)
    assert ask(graph, **fields, seed=4242) == ask(graph, **fields)
    wait_until(lambda: graph.output.count(retry) > retries, "the log of the retry")
    graph.wait_until_idle()


def test_what_dynamo_cannot_migrate_goes_on_even_with_no_decode_worker_left(graph):
    """None has a seed, so the second run would differ unless the gateway had given one."""
    sampled = {"prompt": "hi", "max_tokens": 120, "temperature": 1, "logprobs": 1}
    cases = [
        sampled | {"stream": True, "guided_regex": "[a-z]{400}"},
        sampled | {"stream": True, "n": 3, **LETTERS},
        sampled | {"stream": True, "prompt": ["hi", "hi"], **LETTERS},
    ]
    begun = threading.Barrier(len(cases) + 1, timeout=60)
    with ThreadPoolExecutor() as threads:
        futures = [
            threads.submit(ask, graph, **case, on_chunk=at_chunk(10, begun.wait)) for case in cases
        ]
        begun.wait()
        assert any("running" in graph.metrics(name).busy() for name in ("decode-0", "decode-1"))
        for worker in [graph.process_of(name) for name in ("decode-0", "decode-1")]:
            worker.kill()
        assert ask(graph, **STORY).completion_tokens == 60
    for future, count in zip(futures, (1, 3, 2), strict=True):
        choices = future.result().choices
        assert [(len(each.text), len(each.logprobs)) for each in choices] == [(120, 120)] * count
        assert len({each.text for each in choices}) == count


def test_the_streams_of_every_protocol_survive_their_frontend(graph):
    claude = anthropic.Anthropic(base_url=graph.url, api_key="unused", max_retries=0)
    greedy = {"model": graph.model, "extra_body": {"temperature": 0}}

    def chat(on_chunk):
        return ask(graph, chat="hi", max_tokens=120, stream=True, on_chunk=on_chunk, **LETTERS)

    def messages(on_chunk):
        turns = [{"role": "user", "content": "hi"}]
        with claude.messages.stream(messages=turns, max_tokens=120, **greedy) as stream:
            for _ in stream:
                on_chunk()
            return stream.get_final_text(), stream.get_final_message().usage.output_tokens

    def responses(on_chunk):
        events = []
        for event in graph.client.responses.create(
            input="hi", max_output_tokens=120, stream=True, **greedy
        ):
            on_chunk()
            events.append(event)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[0].response.id == events[-1].response.id
        text = "".join(event.delta for event in events if event.type.endswith("text.delta"))
        assert text == events[-1].response.output_text
        return text

    doors = (chat, messages, responses)
    begun = threading.Barrier(len(doors) + 1, timeout=60)
    with ThreadPoolExecutor() as threads:
        expected = list(threads.map(lambda door: door(lambda: None), doors))
        futures = [threads.submit(door, at_chunk(10, begun.wait)) for door in doors]
        begun.wait()
        assert any("running" in graph.metrics(name).busy() for name in ("decode-0", "decode-1"))
        kill(graph, "frontend")
    assert [future.result() for future in futures] == expected


def test_decode_goes_on_without_its_prefill_worker(graph):
    expected = ask(graph, **PENALIZED)
    assert (
        ask(graph, **PENALIZED, on_chunk=at_chunk(0, lambda: kill(graph, "prefill-0"))) == expected
    )
    assert ask(graph, **PENALIZED) == expected
    assert not graph.is_split()


def test_a_request_inside_the_only_prefill_worker_is_answered(graph):
    expected = ask(graph, **STORY)
    (engine,) = graph.process_of("prefill-0").children()
    engine.suspend()
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(ask, graph, **STORY)
        in_flight = "dynamo_component_inflight_requests"
        wait_until(lambda: graph.metrics("prefill-0").value(in_flight), "the request to arrive")
        kill(graph, "prefill-0")
        assert reply.result(timeout=60) == expected


def test_the_only_prefill_worker_drains_and_fails_no_request(graph):
    prefill, expected = graph.process_of("prefill-0"), ask(graph, **STORY | {"max_tokens": 2})

    def keep_asking():
        while graph.members()["prefill-0"].pid == prefill.pid:
            assert ask(graph, **STORY | {"max_tokens": 2}) == expected

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(keep_asking) for _ in range(3)]
        prefill.terminate()
    for client in clients:
        client.result()


def test_a_reused_request_id_is_no_migration(graph):
    headers = {"x-dynamo-request-id": str(uuid.uuid4())}
    for length in (10, 20):
        answer = graph.complete("x" * length, max_tokens=2, extra_headers=headers)
        assert answer.usage.prompt_tokens == length


def test_without_a_heartbeat_the_frontend_moves_on_and_the_sleeper_does_no_harm(
    tmp_path, tiny_model
):
    workers, frontend = unsplit(SLOW, replicas=2), {"worker-silence-seconds": 2}
    top = {"heartbeat-seconds": 0}
    with running_graph(tmp_path, tiny_model, workers, frontend, top=top) as graph:
        expected, sleepers, chunks = ask(graph, **PENALIZED), [], itertools.count()

        def freeze_then_wake():
            number = next(chunks)
            if number == 10:
                sleepers.append(graph.process_of(busy_worker(graph, "worker-0", "worker-1")))
                sleepers[0].suspend()
            elif number == 40:
                sleepers[0].resume()

        assert ask(graph, **PENALIZED, on_chunk=freeze_then_wake) == expected
        graph.wait_until_idle()
        assert sleepers[0].pid in [member.pid for member in graph.members().values()]
        assert [ask(graph, **PENALIZED) for _ in range(3)] == [expected] * 3


class TestOverload:
    @pytest.fixture(scope="class")
    @classmethod
    def graph(cls, tmp_path_factory, tiny_model):
        limits = {"num-kv-blocks": 6, "max-batch-size": 8, "max-queued-requests": 32}
        with running_graph(
            tmp_path_factory.mktemp("small"), tiny_model, split(SLOW | limits)
        ) as graph:
            yield graph

    def test_a_pool_far_too_small_finishes_every_request(self, graph):
        cases = [
            {"prompt": f"{index} " * (1 + index), "max_tokens": 1 + index % 3 * 4, **LETTERS}
            for index in range(40)
        ]
        with ThreadPoolExecutor(40) as threads:
            replies = list(threads.map(lambda case: ask(graph, **case), cases))
        graph.wait_until_idle()
        assert replies[::4] == [ask(graph, **case) for case in cases[::4]]
        assert (
            graph.metrics("decode-0").value("baton_kv_transfers_total", outcome="recomputed") == 0
        )
        assert ask(graph, prompt="y" * 188, max_tokens=5, **LETTERS).completion_tokens == 5

    def test_past_the_bound_comes_a_503_while_the_others_still_wait(self, graph):
        def status(index):
            try:
                return ask(
                    graph, prompt=str(index).ljust(100), max_tokens=2, **LETTERS
                ).completion_tokens
            except openai.APIStatusError as error:
                return error.status_code

        (engine,) = graph.process_of("prefill-0").children()
        with ThreadPoolExecutor(60) as threads:
            engine.suspend()
            try:
                futures = [threads.submit(status, index) for index in range(60)]
                wait_until(lambda: sum(each.done() for each in futures) == 20, "20 refusals")
            finally:
                engine.resume()
        assert sorted(each.result() for each in futures) == [2] * 40 + [503] * 20
        graph.wait_until_idle()


def test_a_client_that_stops_reading_holds_up_nobody_and_no_block(tiny_graph):
    fields = {"prompt": "hi", "max_tokens": 400, "n": 32, "logprobs": 5, "ignore_eos": True}
    body = json.dumps(fields | {"model": tiny_graph.model, "stream": True, "temperature": 1})
    head = (
        "POST /v1/completions HTTP/1.1\r\nHost: baton\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}"
    )

    def generated():
        return tiny_graph.metrics("decode-0").value("baton_generated_tokens_total")

    before = generated()
    with contextlib.closing(socket.socket()) as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", tiny_graph.port))
        stalled.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: generated() - before == 400 * 32, "the whole answer", seconds=90)
        tiny_graph.wait_until_idle()
        assert ask(tiny_graph, prompt="hi", max_tokens=3, **LETTERS).completion_tokens == 3
