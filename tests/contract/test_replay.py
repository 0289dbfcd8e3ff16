"""Frames recorded from the built-in engine, replayed as they came and with faults."""

from pathlib import Path

import msgspec
import pytest

from baton.contract import Abort, End, Response, Tokens, assemble
from baton.contract.codec import StreamDecoder
from baton.contract.routing import MAX_UNREAD_FRAMES, FrameRouter

RECORDING = Path(__file__).with_name("recordings") / "version-1"


@pytest.fixture
def frames():
    batches = StreamDecoder().feed(RECORDING.with_suffix(".frames").read_bytes())
    return [frame for batch in batches for frame in batch.frames]


@pytest.fixture
def recorded():
    lines = RECORDING.with_suffix(".jsonl").read_bytes()
    return {each.request_id: each for each in msgspec.json.Decoder(Response).decode_lines(lines)}


async def replay(frames, request_ids):
    sent = []
    router = FrameRouter(sent.append)
    streams = [router.open(request_id) for request_id in request_ids]
    for frame in frames:
        router.route(frame)
    return {each.request_id: await assemble(each) for each in streams}, router.dropped, sent


async def test_a_recording_gives_the_recorded_responses(frames, recorded):
    assert await replay(frames, recorded) == (recorded, {}, [])
    assert {each.reason for each in recorded.values()} == {"stop", "length", "cancelled", "error"}
    assert [len(choice.token_ids) for choice in recorded["choices"].choices] == [4, 4]
    assert recorded["prefill"].ticket.prompt_tokens == 40


async def test_repeated_frames_are_dropped_and_counted(frames, recorded):
    responses, dropped, _ = await replay([each for each in frames for _ in range(2)], recorded)
    assert responses == recorded
    assert dropped == {"duplicate": len(frames) - len(recorded), "late": len(recorded)}


async def test_frames_after_the_end_are_dropped_and_counted(frames, recorded):
    responses, dropped, _ = await replay(frames + frames, recorded)
    assert (responses, dropped) == (recorded, {"late": len(frames)})


async def test_any_lost_frame_is_an_error_for_its_request_alone(frames, recorded):
    deltas = [frame for frame in frames if isinstance(frame, Tokens)]
    assert len(deltas) > 10
    for lost in deltas:
        responses, _, sent = await replay([each for each in frames if each is not lost], recorded)
        failure = responses.pop(lost.request_id).failure
        assert failure.kind == "protocol"
        assert f"frame {lost.number} was due" in failure.message
        assert sent == [Abort(lost.request_id)]
        assert responses.items() <= recorded.items()


async def test_a_stream_has_one_terminal_frame(frames):
    router = FrameRouter(lambda command: None)
    stream = router.open("length")
    for frame in frames + frames:
        router.route(frame)
    assert [isinstance(frame, End) async for frame in stream] == [False] * 6 + [True]


async def test_a_stream_that_nobody_reads_is_given_up():
    sent = []
    router = FrameRouter(sent.append)
    router.open("unread")
    for number in range(MAX_UNREAD_FRAMES + 5):
        assert sent == ([Abort("unread")] if number > MAX_UNREAD_FRAMES else [])
        router.route(Tokens("unread", number, (7,)))
