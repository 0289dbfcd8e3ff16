from pathlib import Path

import pytest

from baton.gateways.refusal import RefusalError
from baton.gateways.runpod.jobs import CHAT, COMPLETIONS, Call, read_job
from baton.gateways.runpod.replies import event_text
from baton.gateways.runpod.settings import RunpodSettings
from baton.settings.schema.setting import settings_of


@pytest.mark.parametrize(
    ("job", "path", "body"),
    [
        ({"openai_route": "/v1/models", "openai_input": {}}, "/v1/models", None),
        ({"openai_input": {"model": None, "n": 2}, "prompt": "a"}, CHAT, {"n": 2}),
        ({"route": "/v1/responses", "body": {"input": "a"}}, "/v1/responses", {"input": "a"}),
        ({"route": "/v1/responses", "method": "post"}, "/v1/responses", {}),
        ({"route": "/v1/models", "method": "GET", "body": {"a": 1}}, "/v1/models", None),
        ({"prompt": [5], "sampling_params": {"seed": None}}, COMPLETIONS, {"prompt": [5]}),
        (
            {"prompt": "a", "max_tokens": 3, "seed": 1, "sampling_params": {"seed": 2}},
            COMPLETIONS,
            {"prompt": "a", "max_tokens": 3, "seed": 2},
        ),
    ],
)
def test_a_job_becomes_a_request_for_the_served_model(job, path, body):
    assert read_job(job, "m") == Call(path, None if body is None else body | {"model": "m"})


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (None, "Expected `object`"),
        ({}, "needs one of"),
        ({"openai_route": CHAT}, "needs a request in `openai_input`"),
        ({"prompt": "a", "stream": "yes"}, "stream"),
        ({"prompt": "a", "sampling_params": [1]}, "sampling_params"),
        ({"route": "/v1/models", "method": "DELETE"}, "GET or POST"),
        ({"route": "/metrics"}, "under /v1/"),
        ({"route": "v1/models"}, "under /v1/"),
        ({"route": "/v1/a b\n"}, "under /v1/"),
    ],
)
def test_a_malformed_job_is_refused_by_name(job, words):
    with pytest.raises(RefusalError, match=words):
        read_job(job, "m")


def test_an_error_in_mid_stream_fails_the_job():
    assert event_text([b'data: {"text": "error"}', b"data: [DONE]"]).count("\n\n") == 2
    with pytest.raises(RefusalError, match="the engine died"):
        event_text([b"data: {}", b'data: {"error": {"message": "the engine died", "code": 500}}'])


def test_the_page_names_every_variable():
    page = (Path(__file__).parents[2] / "docs/reference/flags.md").read_text()
    assert [each.env for each in settings_of(RunpodSettings) if each.env[0] not in page] == []


@pytest.mark.parametrize("unset", [{"model": None}, {"sampling_params": {"model": ""}}])
def test_a_plain_job_with_an_empty_model_gets_the_served_one(unset):
    assert read_job({"prompt": "Hi"} | unset, "m").body == {"model": "m", "prompt": "Hi"}
