import json

import pytest

from baton.bench.verify.answers import Answer, read_answer
from baton.bench.verify.comparison import Difference, compare
from baton.bench.verify.prompts import make_requests


def reply(*choices):
    return read_answer(json.dumps({"choices": choices}).encode())


def test_a_difference_names_its_request_and_its_first_token():
    reference = [Answer("ab", (-1.0, -2.0))] * 3
    others = [reference[0], Answer("ab", (-1.0, -2.5)), Answer("abc", (-1.0, -2.0, -3.0))]
    comparison = compare(reference, others)
    assert (comparison.same_text, comparison.same_logprobs, comparison.agrees) == (2, 1, False)
    assert comparison.differences == [
        Difference(1, "other logprobs", 1),
        Difference(2, "other text", 2),
    ]


@pytest.mark.parametrize(
    "answer",
    [
        read_answer(b"<html>"),
        reply(),
        reply({"text": ""}),
        reply({"text": "a", "logprobs": {"token_logprobs": []}}),
        reply({"text": "ab", "logprobs": {"token_logprobs": [-1, None]}}),
        reply({"text": "a", "logprobs": {"token_logprobs": [float("nan")]}}),
        reply({"text": "a", "logprobs": {"token_logprobs": [-1]}, "finish_reason": "abort"}),
    ],
)
def test_an_answer_that_shows_nothing_does_not_even_agree_with_itself(answer):
    assert not compare([answer], [answer]).agrees


def test_no_answers_are_no_agreement():
    assert not compare([], []).agrees


def test_a_chats_reasoning_is_part_of_its_text():
    message = {"reasoning_content": "Hm. ", "content": "Yes"}
    answer = reply({"message": message, "logprobs": {"content": [{"logprob": -1}]}})
    assert answer == Answer("Hm. Yes", (-1.0,))


def test_prompts_span_several_blocks_share_none_and_end_in_mid_sentence():
    prompts = [request.prompt for seed in (0, 1) for request in make_requests(seed)]
    assert len({prompt[:16] for prompt in prompts}) == 64
    assert all(100 <= len(prompt.split()) <= 400 and prompt[-1].isalnum() for prompt in prompts)
