import asyncio
import time

from aiohttp import web
from aiohttp.test_utils import TestServer

from baton.bench.report.outcome import Outcome
from baton.bench.serving.client import RequestOptions, connect
from baton.bench.serving.load_generator import LoadGenerator
from baton.bench.workloads.synthetic import Fixed, MultiTurn
from baton.bench.workloads.workload import closed_loop, open_loop


async def run(workload, answer):
    outcomes = []

    async def send(body, outcome, clock):
        await answer(outcome)

    await asyncio.wait_for(LoadGenerator(workload, lambda _: b"", send, outcomes.append).run(), 20)
    assert sorted(outcome.index for outcome in outcomes) == list(range(len(workload.requests)))
    return sorted(outcomes, key=lambda outcome: outcome.index)


async def test_a_closed_loop_fills_its_slots_and_keeps_turns_in_order():
    workload = closed_loop(MultiTurn(conversations=5, turns=4).sample(0), 3)
    running, counts = set(), []

    async def answer(outcome):
        running.add(outcome.index)
        counts.append(len(running))
        await asyncio.sleep(0.001 * (1 + outcome.index % 4))
        running.remove(outcome.index)

    outcomes = await run(workload, answer)
    assert max(counts) == 3
    for request, outcome in zip(workload.requests[5:], outcomes[5:], strict=True):
        assert outcome.sent >= outcomes[request.after].ended


async def test_an_open_loop_waits_for_no_answer_and_counts_from_the_schedule():
    times, all_open = [0, 0.01, 0.02], asyncio.Barrier(3)

    async def answer(outcome):
        if outcome.index == 0:
            time.sleep(0.05)  # the generator itself falls behind
        await all_open.wait()

    outcomes = await run(open_loop(Fixed(requests=3).sample(0), times), answer)
    assert [outcome.due for outcome in outcomes] == times
    assert outcomes[1].sent >= 0.05


async def test_in_an_open_loop_a_turn_is_due_once_the_last_has_ended():
    workload = open_loop(MultiTurn(conversations=1, turns=2).sample(0), [0, 0])
    first, second = await run(workload, lambda _: asyncio.sleep(0.01))
    assert second.due == first.ended


async def error_from(handler, timeout=20):
    app = web.Application()
    app.router.add_post("/v1/completions", handler)
    options = RequestOptions("ids", {}, timeout, api_key="sesame")
    outcome = Outcome(index=0, due=0, sent=0)
    async with TestServer(app) as server, connect(str(server.make_url("/v1")), options) as client:
        await client.send(b"{}", outcome, time.perf_counter)
    return outcome.error


async def test_the_key_is_sent_and_never_reported():
    async def refuse(request):
        message = f"{request.headers['Authorization']} is wrong"
        return web.json_response({"error": {"message": message}}, status=401)

    assert (await error_from(refuse)).startswith("HTTP 401: Bearer *** is wrong (the key comes")


async def test_a_broken_connection_is_an_error():
    async def break_off(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b'data: {"choices": [{"text": "a"}]}\n\n')
        request.transport.close()
        return response

    assert await error_from(break_off) == "the connection broke in mid-stream"


async def test_silence_is_an_error():
    async def say_nothing(_):
        await asyncio.sleep(20)

    assert await error_from(say_nothing, timeout=0.05) == "nothing came for 0.05 s (--timeout)"


async def test_keep_alive_comments_do_not_put_off_the_timeout():
    async def only_comment(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(300):
            await response.write(b":\n\n")
            await asyncio.sleep(0.01)
        return response

    assert await error_from(only_comment, timeout=0.5) == "nothing came for 0.5 s (--timeout)"


async def test_a_kept_connection_that_the_server_drops_is_no_error_but_a_new_one_is():
    served, refusing = set(), False

    async def answer_once_per_connection(request):
        if refusing or request.transport in served:
            request.transport.close()
        served.add(request.transport)
        chunk = b'data: {"choices": [{"text": "a", "finish_reason": "length"}]}\n\n'
        return web.Response(body=chunk + b"data: [DONE]\n\n", content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/v1/completions", answer_once_per_connection)
    options, errors = RequestOptions("ids", {}, 20), []
    async with TestServer(app) as server, connect(str(server.make_url("/v1")), options) as client:
        for refusing in (False, False, True):  # noqa: B007
            outcome = Outcome(index=0, due=0, sent=0)
            await client.send(b"{}", outcome, time.perf_counter)
            errors.append(outcome.error)
    assert errors == [None, None, "Server disconnected"]
