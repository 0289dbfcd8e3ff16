"""A second run of a stream, cut into other chunks, must continue the first exactly."""

import json
import random

import pytest

from baton.gateways.retries.replay import DivergenceError, Replay
from baton.gateways.retries.transcript import MAX_BYTES, Transcript
from baton.runtime.openai_wire import parse_event, split_events

DONE = b"data: [DONE]"


def event(chunk):
    name = f"event: {chunk['type']}\n" if "type" in chunk else ""
    return f"{name}data: {json.dumps(chunk)}".encode()


def cut(text, chance):
    while text:
        size = chance.randint(1, 4)
        yield text[:size]
        text = text[size:]


def chat(run, texts, chance):
    def chunk(index, delta, finish=None):
        choice = {"index": index, "delta": delta, "finish_reason": finish}
        return {"id": run, "created": run, "choices": [choice]}

    def choice(index, text):
        first, *rest = cut(text, chance)
        yield chunk(index, {"role": "assistant", "reasoning_content": first})
        yield from (chunk(index, {"reasoning_content": piece}) for piece in rest)
        yield from (chunk(index, {"content": piece}) for piece in cut(text, chance))
        call = {"index": 0, "id": f"call-{run}", "type": "function", "function": {"name": "f"}}
        yield chunk(index, {"tool_calls": [call]})
        for piece in cut(text, chance):
            yield chunk(index, {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
        yield chunk(index, {}, "tool_calls")

    waiting = [list(choice(*each)) for each in enumerate(texts)]
    while waiting := [chunks for chunks in waiting if chunks]:
        yield chance.choice(waiting).pop(0)
    yield {"id": run, "created": run, "choices": [], "usage": {"total_tokens": 9}}


def read_chat(chunks):
    said = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        delta = dict(choice["delta"], finish=choice["finish_reason"])
        for call in delta.pop("tool_calls", None) or ():
            delta |= call["function"] | {"calls": call.get("id") and "1"}
        for name, value in delta.items():
            key = choice["index"], name
            said[key] = said.get(key, "") + (value or "")
    return said, {(chunk["id"], chunk["created"]) for chunk in chunks}, chunks[-1]["usage"]


def messages(run, texts, chance):
    yield {"type": "message_start", "message": {"id": run}}
    for index, text in enumerate(texts):
        yield {"type": "content_block_start", "index": index, "content_block": {"type": "text"}}
        for piece in cut(text, chance):
            yield {"type": "content_block_delta", "index": index, "delta": {"text": piece}}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}


def read_messages(chunks):
    return [
        part
        for chunk in chunks
        for part in (chunk["delta"]["text"] if "text" in chunk.get("delta", {}) else [chunk])
    ]


def responses(run, texts, chance):
    def unnumbered():
        yield {"type": "response.created", "response": {"id": run}}
        for index, text in enumerate(texts):
            where = {"output_index": index}
            item = {"item": {"id": f"{run}-{index}"}}
            yield {"type": "response.output_item.added", **where, **item}
            for piece in cut(text, chance):
                delta = {"item_id": item["item"]["id"], "delta": piece}
                yield {"type": "response.output_text.delta", **where, **delta}
            yield {"type": "response.output_item.done", **where, **item}
        yield {"type": "response.completed", "response": {"id": run}}

    return (chunk | {"sequence_number": number} for number, chunk in enumerate(unnumbered()))


def read_responses(chunks):
    assert [chunk["sequence_number"] for chunk in chunks] == list(range(len(chunks)))
    ids = {(chunk.get("item") or chunk.get("response") or {}).get("id") for chunk in chunks}
    ids |= {chunk.get("item_id") for chunk in chunks}
    # An item that the first run did not reach keeps the second run's id, in all of its events.
    assert len(ids - {None}) == 3 and chunks[0]["response"] == chunks[-1]["response"]
    return [part for chunk in chunks for part in chunk.get("delta") or [chunk["type"]]]


PROTOCOLS = [(chat, read_chat), (messages, read_messages), (responses, read_responses)]
TEXTS = ["aaaa 東京 bbb", "a ship at night"]


def continued(sent, second):
    replay = Replay(sent)
    return sent + split_events(b"".join(map(replay.new_part, [*map(event, second), DONE])))[0]


@pytest.mark.parametrize("write, read", PROTOCOLS)
def test_a_stream_that_is_lost_twice_anywhere_reads_as_one(write, read):
    for seed in range(150):
        chance = random.Random(seed)
        first = list(write("one", TEXTS, chance))
        events = [event(chunk) for chunk in first[: chance.randint(1, len(first))]]
        longer = continued(events, write("two", TEXTS, chance))
        events = longer[: chance.randint(len(events), len(longer) - 1)]
        *events, end = continued(events, write("three", TEXTS, chance))
        assert end == DONE
        assert read([json.loads(parse_event(each).data) for each in events]) == read(first), seed


@pytest.mark.parametrize("write", [write for write, _ in PROTOCOLS])
@pytest.mark.parametrize("other", ["a ship at noon", "a ship"])
def test_another_or_a_shorter_answer_is_noticed(write, other):
    chance = random.Random(0)
    sent = [event(chunk) for chunk in write("one", TEXTS, chance)][:-2]
    with pytest.raises(DivergenceError):
        continued(sent, write("two", [TEXTS[0], other], chance))


def test_a_longer_answer_is_noticed_after_its_end_was_sent():
    def chunk(text, finish=None):
        return {"choices": [{"index": 0, "text": text, "finish_reason": finish}]}

    with pytest.raises(DivergenceError):
        continued([event(chunk("ab", "stop"))], [chunk("abcd"), chunk("", "stop")])


@pytest.mark.parametrize("other", [{"type": "tool_use", "name": "delete"}, {"type": "text"}])
def test_a_block_that_opens_otherwise_is_noticed(other):
    def start(block):
        return {"type": "content_block_start", "index": 0, "content_block": block}

    with pytest.raises(DivergenceError):
        continued([event(start({"type": "tool_use", "name": "read"}))], [start(other)])


def test_the_first_chunk_of_a_choice_passes_although_it_has_no_text():
    chunks = [{"choices": [{"index": index, "text": ""}], "nvext": {}} for index in range(2)]
    _, second, _ = continued([event(chunks[0])], chunks)
    assert json.loads(parse_event(second).data) == chunks[1]


def test_other_logprobs_are_noticed():
    def chunk(logprob):
        return {"choices": [{"index": 0, "text": "a", "logprobs": {"token_logprobs": [logprob]}}]}

    assert continued([event(chunk(-1.0))], [chunk(-1.0)]) == [event(chunk(-1.0)), DONE]
    with pytest.raises(DivergenceError):
        continued([event(chunk(-1.0))], [chunk(-1.5)])


def test_a_transcript_keeps_every_event_up_to_its_limit():
    transcript, chance = Transcript(), random.Random(0)
    events = [b"data: %d" % number for number in range(30_000)]
    for each in events:
        transcript.add(each + b"\n\n")
    assert transcript.is_whole and transcript.events() == events
    transcript.add(chance.randbytes(MAX_BYTES))
    assert not transcript.is_whole
