"""The gateway's part in `echo` and `prompt_logprobs`, in cases that a healthy graph never shows."""

import json

import pytest

from baton.gateways.fields.body import Fields
from baton.gateways.prompts.chunks import ChunkMender, join_chunks
from baton.gateways.prompts.replies import with_prompt_data
from baton.gateways.prompts.requests import prompt_request
from baton.gateways.refusal import RefusalError
from baton.gateways.retries.retrier import Answer
from baton.gateways.routes import CHAT, COMPLETIONS


def asked(path=COMPLETIONS, **fields):
    return prompt_request(path, Fields(json.dumps(fields).encode()))


def chunk(text, data=None, finish=None, **nvext):
    choice = {"index": 0, "text": text, "finish_reason": finish}
    return {"choices": [choice], "nvext": nvext | {"engine_data": data}}


def echo(text):
    return {"echo": {"text": text}}


@pytest.mark.parametrize(
    "body", [b'{"prompt": "echo"}', b'{"echo": false, "prompt_logprobs": null}']
)
def test_other_requests_are_left_as_they_are(body):
    fields = Fields(body)
    assert prompt_request(COMPLETIONS, fields) is None and fields.encode() is body


def test_a_clients_own_nvext_is_kept():
    nvext = {"extra_fields": ["completion_token_ids"], "cache_salt": "salt"}
    fields = Fields(json.dumps({"prompt": [5], "echo": True, "nvext": nvext}).encode())
    request, sent = prompt_request(COMPLETIONS, fields), fields.get("nvext")
    assert sent["cache_salt"] == "salt" and "completion_token_ids" in sent["extra_fields"]
    mender = ChunkMender(request)
    chunks = [chunk("a", echo("p"), completion_token_ids=[7]), chunk("b", completion_token_ids=[8])]
    assert join_chunks(list(map(mender.mend, chunks)))["nvext"] == {"completion_token_ids": [7, 8]}


def test_the_grown_prompt_of_a_migrated_request_is_not_echoed():
    mender = ChunkMender(asked(prompt=[5], echo=True))
    chunks = [chunk("a", echo("p")), chunk("b", echo("pa"), "length")]
    (choice,) = join_chunks(list(map(mender.mend, chunks)))["choices"]
    assert choice == {"index": 0, "text": "pab", "finish_reason": "length"}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_an_answer_that_lacks_the_workers_data_is_an_error(path):
    mender = ChunkMender(asked(path, prompt_logprobs=0, stream=True))
    with pytest.raises(RefusalError, match="`nvext` extensions are enabled"):
        mender.mend(chunk("a", finish="length"))


async def test_a_stream_that_ends_early_makes_no_whole_answer():
    async def pieces():
        yield b"data: " + json.dumps(chunk("a", echo("p"))).encode() + b"\n\n"

    answer = with_prompt_data(Answer([], True, pieces()), asked(prompt="p", echo=True))
    with pytest.raises(RefusalError, match="broke off"):
        await answer.read()
