"""Triton's generate extension, on real weights."""

import gzip
from urllib.parse import quote

import pytest

from tests.support.graphs import SMOL

PROMPT = "The capital of France is"
OPEN_ENDED = "Once upon a time,"
GENERATE = "/v2/models/ensemble/generate"
STREAM = "/v2/models/ensemble/generate_stream"


@pytest.fixture(scope="module")
def greedy(split_graph):
    choice = split_graph.complete(PROMPT, max_tokens=5, logprobs=0).choices[0]
    assert choice.text.startswith(" Paris.")
    return choice


def body(**inputs):
    return {"text_input": PROMPT, "max_tokens": 5} | inputs


def text(gateway, **inputs):
    reply = gateway.post(GENERATE, body(exclude_input_in_output=True, **inputs))
    assert reply.status == 200, reply.body
    return reply.json()["text_output"]


def test_by_default_the_reply_is_greedy_and_starts_with_the_prompt(gateway, greedy):
    assert gateway.post(GENERATE, body(id="a1", bad_words="", stop_words="")).json() == {
        "id": "a1",
        "model_name": "ensemble",
        "model_version": "1",
        "sequence_end": False,
        "sequence_id": 0,
        "sequence_start": False,
        "text_output": PROMPT + greedy.text,
    }


@pytest.mark.parametrize("name", [SMOL, quote(SMOL, safe=""), "tensorrt_llm_bls/versions/1"])
def test_each_name_works_with_no_content_type(gateway, name):
    reply = gateway.post(f"/v2/models/{name}/generate", body(max_tokens=1), {"Content-Type": None})
    assert reply.json()["text_output"] == f"{PROMPT} Paris"


def test_a_stream_has_only_new_text_and_no_done(gateway, greedy):
    counts = {"return_num_input_tokens": True, "return_num_output_tokens": True}
    reply = gateway.post(STREAM, body(parameters={"stream": True} | counts))
    assert reply.headers["Content-Type"] == "text/event-stream; charset=utf-8"
    events = reply.events()
    assert len(events) > 1 and "".join(each["text_output"] for each in events) == greedy.text
    assert sum(each["num_output_tokens"] for each in events) == 5
    assert {each["num_input_tokens"] for each in events} == {5}


def test_without_the_stream_input_there_is_one_event(gateway, greedy):
    (event,) = gateway.post(STREAM, body()).events()
    assert event["text_output"] == PROMPT + greedy.text


def test_each_sampling_input_takes_effect(gateway):
    def story(**parameters):
        return text(gateway, text_input=OPEN_ENDED, parameters=parameters)

    likeliest, drawn = story(), story(temperature=2, random_seed=2**63 + 1)
    assert drawn != likeliest
    assert story(temperature=2, random_seed=2**63 + 1) == drawn
    assert story(temperature=2, random_seed=2) != drawn
    assert story(temperature=2, random_seed=2, top_k=1) == likeliest
    assert story(temperature=2, random_seed=2, top_p=0.0001) == likeliest


def test_a_stop_word_ends_the_text_and_stays_in_it(gateway):
    assert text(gateway, stop_words=[*"0123456789", "is."]) == " Paris."
    events = gateway.post(STREAM, body(stream=True, stop_words="is.")).events()
    assert "".join(each["text_output"] for each in events) == " Paris."


@pytest.mark.parametrize("words", ["Paris", ["Berlin", " Paris"]])
def test_a_bad_word_is_never_said(gateway, words):
    assert "Paris" not in text(gateway, parameters={"bad_words": words})


def test_a_bad_phrase_bans_only_its_whole(gateway):
    answer = text(gateway, bad_words="Paris.")
    assert answer.startswith(" Paris") and "Paris." not in answer


def test_further_outputs_come_when_asked_for(gateway, greedy):
    asked = ["log_probs", "cumulative_logprob", "finish_reason", "stop_reason", "num_output_tokens"]
    inputs = {f"return_{name}": True for name in asked}
    reply = gateway.post(GENERATE, body(stop_words=".", **inputs)).json()
    expected = greedy.logprobs.token_logprobs[:2]
    assert reply["output_log_probs"] == pytest.approx(expected, abs=1e-3)
    assert reply["cum_log_probs"] == reply["cumulative_logprob"] == sum(reply["output_log_probs"])
    assert [reply[name] for name in asked[2:]] == ["stop", ".", 2]


def test_several_sequences_are_a_list_or_carry_their_index(gateway):
    inputs = {"num_return_sequences": 2, "temperature": 2, "seed": 3, "max_tokens": 3}
    streamed = ["", ""]
    for event in gateway.post(STREAM, body(stream=True, **inputs)).events():
        streamed[event["sequence_index"]] += event["text_output"]
    assert text(gateway, **inputs) == streamed and streamed[0] != streamed[1]


@pytest.mark.parametrize(
    "method, path, sent, status, message",
    [
        ("POST", "/v2/models/nobody/generate", body(), 404, "nobody"),
        ("POST", "/v2/models/ensemble/versions/2/generate", body(), 404, "version 2"),
        ("POST", "/v2/nothing", body(), 404, "no route"),
        ("GET", GENERATE, None, 405, "POST"),
        ("POST", GENERATE, b"{", 400, "JSON"),
        ("POST", GENERATE, body(stream=True), 400, "generate_stream"),
        ("POST", GENERATE, body(temperature=-1), 400, "emperature"),
        ("POST", GENERATE, body(bad_words="x" * 1025), 400, "1024"),
        ("POST", STREAM, body(stream=True, max_tokens=10**6), 400, "8192"),
    ],
)
def test_errors_have_tritons_shape(gateway, method, path, sent, status, message):
    reply = gateway.request(method, path, sent)
    assert (reply.status, list(reply.json())) == (status, ["error"])
    assert isinstance(reply.json()["error"], str) and message in reply.json()["error"]


def test_a_compressed_body_is_refused(gateway):
    reply = gateway.post(GENERATE, gzip.compress(b"{}"), {"Content-Encoding": "gzip"})
    assert reply.status == 400 and "compressed" in reply.json()["error"]
