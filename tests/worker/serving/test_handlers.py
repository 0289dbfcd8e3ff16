import asyncio
import math

import pytest
from dynamo.llm.exceptions import Disconnected, EngineShutdown, HttpError, InvalidArgument
from dynamo.runtime import Context

from baton.contract import (
    Abort,
    End,
    Failure,
    Logprobs,
    Release,
    Tokens,
    ticket_to_text,
)
from baton.runtime.route_check import ROUTE_CHECK
from baton.settings.worker import CHANGEABLE_ROLES
from baton.worker.health_payload import health_check_request
from baton.worker.serving.migration_table import MigrationTable, OriginalPrompt
from tests.support.handler_bench import BODY, TICKET, Bench, after_prefill
from tests.support.scripted_client import INFO


async def test_frames_become_chunks_with_usage_on_the_first_and_the_last():
    bench = Bench("aggregated")
    request, chunks = await bench.begin()
    name, logprobs = request.request_id, (Logprobs(-0.5, ((8, -0.5), (3, -math.inf))),)
    bench.client.emit(
        Tokens(name, 0, (8,), logprobs=logprobs, cached_tokens=2),
        Tokens(name, 1, (9, 10), choice=1, cached_tokens=2),
        Tokens(name, 2, (2,), finish="stop", cached_tokens=2),
        End(name, 3, "stop"),
    )
    first, middle, last = await chunks
    assert first["log_probs"] == [-0.5]
    assert first["top_logprobs"] == [
        [{"rank": 1, "token_id": 8, "logprob": -0.5}, {"rank": 2, "token_id": 3, "logprob": -9999}]
    ]
    assert first["completion_usage"]["prompt_tokens_details"] == {"cached_tokens": 2}
    assert middle == {"token_ids": [9, 10], "index": 1}
    assert (last["finish_reason"], last["completion_usage"]["total_tokens"]) == ("stop", 7)


@pytest.mark.parametrize(
    ("stop", "logprobs", "choices", "sizes"),
    [
        (None, None, [0] * 8, [1, 7]),
        (None, None, [0, 0, 0, 1, 1, 1, 1, 1], [1, 2, 5]),
        (None, None, [0] * 4, [1] * 4),
        (["end"], None, [0] * 8, [1] * 8),
        (None, (Logprobs(-1.0),), [0] * 8, [1] * 8),
    ],
)
async def test_a_worker_that_lags_joins_a_choices_waiting_tokens(stop, logprobs, choices, sizes):
    bench, count = Bench("aggregated"), len(choices)
    request, chunks = await bench.begin(BODY | {"stop_conditions": {"stop": stop}})
    name, finishes = request.request_id, [None] * (count - 1) + ["stop"]
    frames = [Tokens(name, n, (n,), choices[n], logprobs, finishes[n]) for n in range(count)]
    bench.client.emit(*frames, End(name, count, "stop"))
    outputs = await chunks
    assert [len(each["token_ids"]) for each in outputs] == sizes
    sent = [(each["index"], token) for each in outputs for token in each["token_ids"]]
    assert sent == list(zip(choices, range(count), strict=True))
    assert (outputs[-1]["finish_reason"], outputs[-1]["stop_reason"]) == ("stop", count - 1)
    assert outputs[-1]["completion_usage"]["completion_tokens"] == count


async def test_a_failure_on_decode_names_the_prefill_worker(caplog):
    bench = Bench("decode")
    body = after_prefill({"ticket": ticket_to_text(TICKET)}, routing={"prefill_worker_id": 77})
    request, chunks = await bench.begin(body)
    bench.client.emit(End(request.request_id, 0, "error", Failure("internal", "why")))
    with pytest.raises(HttpError):
        await chunks
    assert f"Request {request.request_id} failed after prefill on worker 77: why" in caplog.text


@pytest.mark.parametrize("role", CHANGEABLE_ROLES)
@pytest.mark.parametrize(
    ("kind", "error"),
    [
        (None, Disconnected),
        ("invalid_request", InvalidArgument),
        ("overloaded", Disconnected),
        ("internal", HttpError),
        ("protocol", Disconnected),
        ("engine_dead", EngineShutdown),
    ],
)
async def test_only_a_finished_answer_ends_normally(role, kind, error):
    bench = Bench(role)
    request, chunks = await bench.begin()
    ending = ("error", Failure(kind, "why")) if kind else ("cancelled",)
    bench.client.emit(End(request.request_id, 0, *ending))
    with pytest.raises(error):
        await chunks


async def test_a_fault_of_ours_is_logged_and_not_blamed_on_the_client(caplog):
    with pytest.raises(HttpError, match="500"):
        await Bench("aggregated").chunks({"token_ids": None})
    assert "TypeError" in caplog.text


async def test_a_migrated_request_may_overlap_its_first_attempt():
    bench = Bench("aggregated")
    (first, one), (second, two) = [await bench.begin(context=Context("same")) for _ in range(2)]
    assert first.request_id != second.request_id
    bench.client.emit(End(first.request_id, 0, "stop"), End(second.request_id, 0, "stop"))
    await asyncio.gather(one, two)


async def test_a_client_that_leaves_aborts_though_nobody_resumes_the_generator():
    bench, context = Bench("decode"), Context()
    generator = bench.handler.generate(BODY, context)
    first = asyncio.ensure_future(anext(generator))
    request = await bench.client.next_command()
    bench.client.emit(Tokens(request.request_id, 0, (8,)))
    await first
    context.stop_generating()
    assert await bench.client.next_command() == Abort(request.request_id)
    await generator.aclose()


async def test_a_ticket_goes_from_prefill_to_decode():
    prefill, decode = Bench("prefill"), Bench("decode")
    request, chunks = await prefill.begin()
    assert (request.phase, request.stopping.max_tokens) == ("prefill", None)
    prefill.client.emit(End(request.request_id, 0, "length", ticket=TICKET))
    (chunk,) = await chunks
    request, chunks = await decode.begin(after_prefill(chunk["disaggregated_params"]))
    assert (request.phase, request.ticket, request.stopping.max_tokens) == ("decode", TICKET, 1)
    chunks.cancel()


async def test_an_answer_that_is_whole_at_prefill_keeps_every_choice():
    prefill, decode = Bench("prefill"), Bench("decode")
    request, chunks = await prefill.begin()
    frames = [Tokens(request.request_id, n, (2,), choice=n, finish="stop") for n in range(2)]
    prefill.client.emit(*frames, End(request.request_id, 2, "stop"))
    (chunk,) = await chunks
    relayed = await decode.chunks(after_prefill(chunk["disaggregated_params"]))
    assert [(c["index"], c["finish_reason"]) for c in relayed] == [(0, "stop"), (1, "stop")]
    assert decode.client.commands.empty()


@pytest.mark.parametrize(
    "fault", [{"output_options": {"prompt_logprobs": 2}}, {"stop_conditions": {"max_tokens": 99}}]
)
async def test_a_refused_decode_releases_its_ticket(fault):
    bench = Bench("decode")
    with pytest.raises(InvalidArgument):
        await bench.chunks(after_prefill({"ticket": ticket_to_text(TICKET)}, **fault))
    assert await bench.client.next_command() == Release(TICKET)


async def test_a_decode_whose_client_has_already_left_hands_over_its_ticket_and_aborts():
    bench, context = Bench("decode"), Context()
    context.stop_generating()
    request, chunks = await bench.begin(after_prefill({"ticket": ticket_to_text(TICKET)}), context)
    assert request.ticket == TICKET
    assert await bench.client.next_command() == Abort(request.request_id)
    bench.client.emit(End(request.request_id, 0, "cancelled"))
    assert await chunks == []


@pytest.mark.parametrize("params", [{"ticket": "AAAA"}, {"lease": "of another worker"}, "text"])
async def test_an_unreadable_ticket_is_computed_here_counted_and_logged_once(params, caplog):
    bench = Bench("decode")
    for _ in range(2):
        request, chunks = await bench.begin(after_prefill(params))
        assert (request.phase, request.ticket) == ("full", None)
        bench.client.emit(End(request.request_id, 0, "length"))
        await chunks
    assert 'baton_kv_transfers_total{model="m",outcome="recomputed"} 2.0' in bench.metrics.render()
    assert caplog.text.count("unreadable") == 1


async def test_a_canary_takes_no_lease_on_prefill():
    request, chunks = await Bench("prefill").begin(health_check_request(None, INFO))
    assert (request.phase, request.probe, request.stopping.max_tokens) == ("full", True, 1)
    chunks.cancel()


@pytest.mark.parametrize("role", CHANGEABLE_ROLES)
async def test_a_route_check_never_reaches_the_engine(role):
    bench = Bench(role)
    (chunk,) = await bench.chunks(BODY | {"annotations": [ROUTE_CHECK]})
    assert chunk["token_ids"] == []
    assert bench.client.commands.empty()


async def test_decode_learns_from_prefill_where_a_migrated_prompt_ended():
    bench = Bench("decode")
    body = after_prefill({"ticket": ticket_to_text(TICKET), "origin": [2, 1]})
    request, chunks = await bench.begin(body)
    name = request.request_id
    bench.client.emit(
        Tokens(name, 0, (9,), finish="length", cached_tokens=3), End(name, 1, "length")
    )
    (chunk,) = await chunks
    assert request.resumed_tokens == 1
    assert chunk["completion_usage"] == {
        "prompt_tokens": 2,
        "completion_tokens": 2,
        "total_tokens": 4,
        "prompt_tokens_details": {"cached_tokens": 1},
    }


@pytest.mark.parametrize("role", CHANGEABLE_ROLES)
async def test_every_retry_of_a_whole_answer_adds_nothing(role, tmp_path):
    migrations = MigrationTable(tmp_path / "origins")
    migrations.put("one", [5, 6, 7], OriginalPrompt(3, 0), final_length=5)
    bench, retry = Bench(role, migrations), {"token_ids": [5, 6, 7, 8, 2], "eos_token_ids": [2]}
    for _ in range(2):
        outputs = await bench.chunks(BODY | retry, Context("one"))
        relayed = [each["disaggregated_params"] for each in outputs]
        assert relayed == ([{"answer": []}] if role == "prefill" else [])
    assert bench.client.commands.empty()


async def test_a_full_worker_refuses_only_new_requests_and_releases_their_tickets():
    bench, handoff = Bench("decode", max_queued=0), {"ticket": ticket_to_text(TICKET)}
    begun = [await bench.begin() for _ in range(INFO.max_batch_size)]
    with pytest.raises(HttpError, match="503"):
        await bench.chunks(after_prefill(handoff))
    assert await bench.client.next_command() == Release(TICKET)
    begun.append(await bench.begin(after_prefill(handoff | {"origin": [2, 0]})))
    begun.append(await bench.begin(health_check_request(None, INFO)))
    for request, chunks in begun:
        bench.client.emit(End(request.request_id, 0, "length"))
        await chunks
    request, chunks = await bench.begin()
    bench.client.emit(End(request.request_id, 0, "length"))
    assert await chunks == []
