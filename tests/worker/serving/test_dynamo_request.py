import pytest

from baton.contract import Guide, Request, Sampling, Stopping
from baton.errors import BatonError
from baton.worker.health_payload import health_check_request
from baton.worker.serving.dynamo_request import RefusedError, model_defaults, to_request
from tests.support.scripted_client import INFO


def translate(defaults=None, **body):
    return to_request({"token_ids": [5, 6]} | body, "id", defaults or Sampling())


def test_every_option_reaches_the_engine():
    options = {
        "n": 2,
        "seed": -7,
        "temperature": 0.5,
        "top_p": 0.75,
        "top_k": 40,
        "min_p": 0.25,
        "presence_penalty": 0.125,
        "frequency_penalty": -1.0,
        "repetition_penalty": 1.5,
    }
    request = translate(
        sampling_options=options | {"best_of": 2, "guided_decoding": {"regex": "a+", "json": None}},
        stop_conditions={
            "max_tokens": 8,
            "min_tokens": 1,
            "stop": ["END"],
            "stop_token_ids": [9],
            "stop_token_ids_visible": [8],
            "stop_token_ids_hidden": [2],
        },
        output_options={"logprobs": 0, "prompt_logprobs": None},
        eos_token_ids=[2, 3],
        routing={"dp_rank": 1, "cache_salt": "tenant"},
        extra_args={
            "sampling_options": {"allowed_token_ids": [1, 2], "bad_words_token_ids": [[3, 4]]}
        },
    )
    sampling = Sampling(
        **options,
        logprobs=0,
        allowed_token_ids=(1, 2),
        banned_sequences=((3, 4),),
        guide=Guide("regex", "a+"),
    )
    stopping = Stopping(8, 1, (2, 3, 8, 9))
    assert request == Request("id", (5, 6), sampling, stopping, cache_salt="tenant", dp_rank=1)


def test_the_model_fills_in_only_what_the_client_left_out():
    defaults = model_defaults({"temperature": 0.6, "top_k": 20, "top_p": 0.9, "eos_token_id": 2})
    request = translate(defaults, sampling_options={"temperature": 0, "top_k": -1, "top_p": None})
    assert request.sampling == Sampling(temperature=0, top_k=0, top_p=0.9)


def test_a_model_that_does_not_sample_is_greedy_by_default():
    assert model_defaults({"do_sample": False, "temperature": 0.7}).temperature == 0


def test_ignore_eos_leaves_no_stop_token():
    request = translate(stop_conditions={"ignore_eos": True}, eos_token_ids=[2])
    assert request.stopping == Stopping()


@pytest.mark.parametrize(
    ("guided", "guide"),
    [
        ({"json": {"type": "object"}}, Guide("json", '{"type": "object"}')),
        ({"json": {}}, Guide("json", "{}")),
        ({"json": '{"type": "array"}'}, Guide("json", '{"type": "array"}')),
        ({"choice": ["a", "b"]}, Guide("choice", '["a", "b"]')),
        ({"grammar": 'root ::= "a"'}, Guide("grammar", 'root ::= "a"')),
        ({"structural_tag": {"type": "x"}}, Guide("structural_tag", '{"type": "x"}')),
    ],
)
def test_guides(guided, guide):
    assert translate(sampling_options={"guided_decoding": guided}).sampling.guide == guide


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"priority": "high"}, "an option is invalid"),
        ({"multi_modal_data": {"audio_url": [{"Url": "data:,"}]}}, "audio_url"),
        ({"prompt_embeds": "AAAA"}, "prompt_embeds"),
        ({"stop_conditions": {"max_thinking_tokens": 5}}, "max_thinking_tokens"),
        ({"sampling_options": {"best_of": 3}}, "best_of"),
        ({"sampling_options": {"use_beam_search": True}}, "use_beam_search"),
        ({"sampling_options": {"length_penalty": 2.0}}, "length_penalty"),
        ({"sampling_options": {"guided_decoding": {"whitespace_pattern": " "}}}, "whitespace"),
        ({"sampling_options": {"guided_decoding": {"regex": "a", "choice": ["a"]}}}, "regex and"),
        ({"extra_args": {"sampling_options": {"logprob_token_ids": [1]}}}, "logprob_token_ids"),
        ({"extra_args": {"sampling_options": {"allowed_token_ids": "x"}}}, "allowed_token_ids"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(body, named):
    with pytest.raises(RefusedError, match=named):
        translate(**body)


def test_a_priority_hint_keeps_its_order_between_0_and_1():
    hints = [-(2**31), -100, -1, None, 1, 100, 2**31]
    priorities = [translate(routing={"priority": hint}).priority for hint in hints]
    assert priorities == sorted(set(priorities)) and 0 < priorities[0] < priorities[-1] < 1
    assert (priorities[1], priorities[3], priorities[5]) == (0.25, 0.5, 0.75)
    assert translate(priority=1, routing={"priority": -5}).priority == 1


def test_a_canary_is_a_probe_whatever_its_payload():
    request = to_request(
        health_check_request({"token_ids": [7], "_HEALTH_CHECK": False}, INFO), "id", Sampling()
    )
    assert (request.probe, request.prompt, request.stopping.max_tokens) == (True, (7,), 1)


@pytest.mark.parametrize("payload", [{"token_ids": [100]}, {"token_ids": 1}, {"routing": "x"}])
def test_a_canary_that_cannot_be_served_is_refused_at_start(payload):
    with pytest.raises(BatonError, match="--health-check-payload"):
        health_check_request(payload, INFO)
