"""Which faults get another try, against a server that fails as a script says."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web

from baton.gateways.error_shapes import error_events
from baton.gateways.frontend_client import FrontendClient
from baton.gateways.refusal import RefusalError
from baton.gateways.retries.retrier import MAX_COSTLY_RETRIES, MAX_REDRAWS, Retrier
from baton.gateways.routes import COMPLETIONS, RESPONSES
from baton.runtime.addresses import free_port
from baton.runtime.gateway_link import OTHER_TOKENIZER_MESSAGE

DONE = b"data: [DONE]\n\n"
LOST = b'data: {"error": {"message": "Service temporarily unavailable", "code": 503}}\n\n'
BREAK = None


def text(piece):
    return b'data: {"choices":[{"index":0,"text":"%s"}]}\n\n' % piece.encode()


def failure(status, message="Service temporarily unavailable", **headers):
    return lambda: web.json_response({"message": message}, status=status, headers=headers)


class Script:
    """A step is a function that gives a whole reply, or a stream's pieces. The last repeats."""

    def __init__(self, steps, models):
        self.steps, self.models, self.seeds = steps, models, []
        self.namespaces, self.expected = ["only"], []

    async def answer(self, request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": name} for name in self.models]})
        if request.path.endswith("/ready"):
            return web.json_response(
                {"namespaces": {key: {"ready": True} for key in self.namespaces}}
            )
        step = self.steps[min(len(self.seeds), len(self.steps) - 1)]
        self.seeds.append(request.headers["x-dynamo-meta-baton-seed"])
        if callable(step):
            return step()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for piece in step:
            await asyncio.sleep(0.01)  # so that the pieces arrive apart
            await response.write(piece) if piece else request.transport.close()
        return response


@contextlib.asynccontextmanager
async def scripted(*steps, models=("m",), seconds=30):
    script, port = Script(steps, list(models)), free_port()
    runner = web.ServerRunner(web.Server(script.answer), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        async with FrontendClient([f"http://127.0.0.1:{port}"]) as frontends:
            script.stopping = asyncio.Event()
            retrier = Retrier(frontends, seconds, script.stopping, lambda: script.expected)
            script.ask = lambda model="m": retrier.post(COMPLETIONS, {"model": model})
            script.open = lambda: retrier.answer(COMPLETIONS, "m", b"{}", ())
            yield script
    finally:
        await runner.cleanup()


async def refusal_of(asking):
    with pytest.raises(RefusalError) as raised:
        await asking
    return raised.value


async def test_faults_before_the_first_byte_are_tried_again_with_one_seed():
    routing = failure(500, "Failed to generate completions")
    async with scripted(failure(503), routing, [LOST], [BREAK], [text("a"), DONE]) as script:
        assert await script.ask() == text("a") + DONE
        assert len(script.seeds) == 5 and len(set(script.seeds)) == 1
        await script.ask()
        assert len(set(script.seeds)) == 2


@pytest.mark.parametrize("end", [[LOST, DONE], [BREAK], [text("c")[:20], BREAK]])
async def test_a_stream_goes_on_where_it_was_lost(end):
    async with scripted([text("a"), text("b"), *end], [text("abc"), text("d"), DONE]) as script:
        assert await script.ask() == b"".join([*map(text, "abcd"), DONE])


async def test_a_whole_stream_is_not_run_again():
    async with scripted([text("error"), DONE, BREAK]) as script:
        assert await script.ask() == text("error") + DONE
        assert len(script.seeds) == 1


async def test_a_second_run_that_differs_ends_in_an_error_that_says_so():
    async with scripted([text("a"), LOST], [text("b"), DONE]) as script:
        refusal = await refusal_of(script.ask())
    assert b"a second run gave another one" in error_events(COMPLETIONS, refusal)


@pytest.mark.parametrize("new_weights", [[text("xy"), DONE], failure(400, OTHER_TOKENIZER_MESSAGE)])
async def test_beside_new_weights_a_lost_stream_is_tried_until_it_reaches_the_old(new_weights):
    lost = [text("a"), LOST]
    async with scripted(lost, new_weights, new_weights, [text("ab"), DONE]) as script:
        script.namespaces = ["old", "new"]
        assert await script.ask() == text("a") + text("b") + DONE
    async with scripted(lost, new_weights) as script:
        script.namespaces = ["old", "new"]
        assert "the same weights" in (await refusal_of(script.ask())).message
        assert len(script.seeds) == 2 + MAX_REDRAWS


async def test_a_model_of_the_graph_is_waited_for_while_another_serves():
    missing = failure(404, "Model not found")
    async with scripted(*[missing] * 6, [text("a"), DONE], models=["other"]) as script:
        script.expected = ["m"]
        assert await script.ask() == text("a") + DONE
    async with scripted(missing, models=["other"], seconds=0.05) as script:
        script.expected = ["m"]
        assert (await refusal_of(script.ask())).status == 503


async def test_a_failed_response_does_not_close_its_items():
    def event(kind, **fields):
        return f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n".encode()

    begun = event("response.created", response={"error": None})
    closed = event("response.output_item.done", output_index=0)
    failed = event("response.failed", response={"error": {"message": "lost"}})
    async with scripted([begun, closed, failed], seconds=0) as script, script.open() as answer:
        assert await anext(answer.pieces) == begun
        refusal = await refusal_of(anext(answer.pieces))
    assert error_events(RESPONSES, refusal) == closed + failed + DONE


@pytest.mark.parametrize(
    "step, status, tries",
    [
        (failure(400), 400, 1),
        (failure(529), 529, 1),
        (failure(429, "Too many requests"), 503, 1),
        (failure(429, "Service temporarily overloaded"), 429, 1),
        (failure(503, **{"Retry-After": "1"}), 503, 1),
        (failure(404, "Route not found"), 404, 1),
        (lambda: web.Response(status=404), 404, 1 + MAX_COSTLY_RETRIES),
        (failure(500, "Internal server error"), 500, 1 + MAX_COSTLY_RETRIES),
    ],
)
async def test_what_another_try_cannot_mend_gets_few(step, status, tries):
    async with scripted(step) as script:
        assert ((await refusal_of(script.ask())).status, len(script.seeds)) == (status, tries)


async def test_an_unknown_model_is_refused_with_the_known_ones():
    async with scripted(failure(404, "Model not found")) as script:
        refusal = await refusal_of(script.ask("other"))
        assert len(script.seeds) == 1
    assert (refusal.status, refusal.code) == (404, "model_not_found")
    assert refusal.message == "The model 'other' was not found; use m"


async def test_a_request_waits_for_a_worker_and_is_not_sent_meanwhile():
    async with scripted(lambda: web.Response(status=404), [DONE], models=()) as script:
        asking = asyncio.ensure_future(script.ask())
        await asyncio.sleep(0.2)
        assert len(script.seeds) <= 1 and not asking.done()
        script.models.append("m")
        assert await asking == DONE


async def test_a_stopping_gateway_waits_no_longer():
    async with scripted(lambda: web.Response(status=404), models=(), seconds=3600) as script:
        asyncio.get_running_loop().call_later(0.1, script.stopping.set)
        assert (await refusal_of(script.ask())).status == 503


async def test_with_no_worker_in_time_the_status_is_503():
    async with scripted(lambda: web.Response(status=404), models=(), seconds=0.1) as script:
        refusal = await refusal_of(script.ask())
    assert refusal.status == 503 and "no worker" in refusal.message
