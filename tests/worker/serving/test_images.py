"""What the handlers do with images, in front of a scripted engine."""

import asyncio
import dataclasses

import pytest
from dynamo.llm.exceptions import HttpError, InvalidArgument
from dynamo.runtime import Context
from msgspec.structs import replace

from baton.contract import End, Failure, Release, Tokens, ticket_to_text
from baton.worker.serving.encoder_client import EncoderClient
from baton.worker.serving.migration_table import MigrationTable
from tests.support.handler_bench import BODY, TICKET, Bench, after_prefill
from tests.support.media import RULES, data_url, file_server, plain
from tests.support.scripted_client import INFO

RED, BLUE = plain("red"), plain("blue")
SEEING = {
    "info": replace(INFO, takes_images=True),
    "media": dataclasses.replace(RULES, allow_private=True),
}
ENCODER = replace(INFO, takes_images=True, role_refusals={"aggregated": "it only encodes"})


@pytest.fixture
def server():
    with file_server() as running:
        running.pages["/a"] = RED
        yield running


def showing(*urls):
    return {"multi_modal_data": {"image_url": [{"Url": url} for url in urls]}}


async def handoff_for(url, **bench):
    prefill = Bench("prefill", **SEEING, **bench)
    request, chunks = await prefill.begin(BODY | showing(url), Context("one"))
    prefill.client.emit(End(request.request_id, 0, "length", ticket=TICKET))
    return after_prefill((await chunks)[0]["disaggregated_params"], **showing(url))


async def test_a_text_model_fetches_nothing(server):
    with pytest.raises(InvalidArgument, match="text only"):
        await Bench("aggregated", media=SEEING["media"]).chunks(BODY | showing(f"{server.url}/a"))
    assert server.asked == []


async def test_decode_gets_the_file_that_prefill_fetched_and_counts_the_grown_prompt(server):
    body, decode = await handoff_for(f"{server.url}/a"), Bench("decode", **SEEING)
    server.pages["/a"] = BLUE
    request, chunks = await decode.begin(body)
    assert (request.ticket, request.images[0].data, server.asked) == (TICKET, RED, ["/a"])
    name = request.request_id
    decode.client.emit(Tokens(name, 0, (9,), added_tokens=20), End(name, 1, "length"))
    assert (await chunks)[0]["completion_usage"]["prompt_tokens"] == 23


async def test_a_file_too_large_to_carry_is_compared_and_a_change_voids_the_ticket(
    server, monkeypatch
):
    monkeypatch.setattr("baton.worker.serving.images._MAX_FORWARDED_BYTES", 9)
    body, decode = await handoff_for(f"{server.url}/a"), Bench("decode", **SEEING)
    same, first = await decode.begin(body)
    server.pages["/a"] = BLUE
    release, second = await decode.begin(body)
    changed = await decode.client.next_command()
    assert (same.ticket, release) == (TICKET, Release(TICKET))
    assert (changed.phase, changed.ticket, changed.images[0].data) == ("full", None, BLUE)
    decode.client.emit(*(End(each.request_id, 0, "length") for each in (same, changed)))
    await asyncio.gather(first, second)


@pytest.mark.parametrize("role", ["prefill", "decode", "aggregated"])
async def test_an_answer_never_goes_on_about_another_image(server, tmp_path, role):
    migrations = MigrationTable(tmp_path / "origins")
    await handoff_for(url := f"{server.url}/a", migrations=migrations)
    server.pages["/a"] = BLUE
    migrated = BODY | showing(url) | {"token_ids": [*BODY["token_ids"], 9]}
    with pytest.raises(InvalidArgument, match="other content"):
        await Bench(role, migrations, **SEEING).chunks(migrated, Context("one"))


async def test_requests_that_are_still_fetching_fill_the_queue():
    info = replace(SEEING["info"], max_batch_size=1)
    bench, body = Bench("aggregated", max_queued=0, info=info), BODY | showing(data_url(RED))
    first = asyncio.create_task(bench.chunks(body))
    await asyncio.sleep(0)
    with pytest.raises(HttpError, match="503"):
        await bench.chunks(body)
    bench.client.emit(End((await bench.client.next_command()).request_id, 0, "length"))
    await first


class Wire:
    """In place of Dynamo's client: it leads straight to encode handlers."""

    def __init__(self, count):
        self.benches = [Bench("encode", info=ENCODER) for _ in range(count)]
        self.asked = []

    def instance_ids(self):
        return list(range(len(self.benches)))

    async def direct(self, body, instance_id, annotated, context):
        self.asked.append(instance_id)
        return self.benches[instance_id].handler.generate(body, context)


async def through(wire, encoders, data, *ending, delay=0, **more):
    """The ticket that an aggregated worker's engine gets, after an encoder has ended so."""
    bench = Bench("aggregated", **SEEING, encoders=encoders)
    chunks = asyncio.create_task(bench.chunks(BODY | showing(data_url(data))))
    while ending and not (busy := [b for b in wire.benches if not b.client.commands.empty()]):
        await asyncio.sleep(0.001)
    if ending:
        request = await busy[0].client.next_command()
        assert (request.phase, request.prompt) == ("encode", (5, 6, 7))
        assert request.images[0].data == data
        await asyncio.sleep(delay)
        busy[0].client.emit(End(request.request_id, 0, *ending, **more))
    request = await bench.client.next_command()
    bench.client.emit(End(request.request_id, 0, "length"))
    await chunks
    return request.image_ticket and ticket_to_text(request.image_ticket)


async def test_an_image_always_goes_to_the_same_one_of_several_encoders():
    wire, fallbacks = Wire(3), []
    encoders = EncoderClient(wire, fallbacks.append)
    for data in [plain((shade, 0, 0)) for shade in range(12)] * 2:
        assert await through(wire, encoders, data, "stop", ticket=TICKET) == ticket_to_text(TICKET)
    assert wire.asked[:12] == wire.asked[12:]
    assert (set(wire.asked), fallbacks) == ({0, 1, 2}, [])


async def test_a_slow_encoder_is_waited_for(monkeypatch):
    monkeypatch.setattr("baton.worker.serving.encoder_client._SILENCE_SECONDS", 0.5)
    monkeypatch.setattr("baton.worker.serving.handlers.KEEP_ALIVE_SECONDS", 0.01)
    encoders = EncoderClient(wire := Wire(1), [].append)
    assert await through(wire, encoders, RED, "stop", ticket=TICKET, delay=0.7)


async def test_a_failed_encoder_is_left_alone_but_not_one_that_refused_an_image():
    wire, fallbacks = Wire(1), []
    encoders = EncoderClient(wire, fallbacks.append)
    for kind in ("invalid_request", "engine_dead"):
        assert await through(wire, encoders, RED, "error", Failure(kind, "why")) is None
    assert await through(wire, encoders, RED) is None
    assert (wire.asked, fallbacks) == ([0, 0], [1, 1, 1])
