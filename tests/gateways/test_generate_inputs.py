import json

import pytest

from baton.gateways.refusal import RefusalError
from baton.gateways.v2.generate_inputs import completion_request, parse_inputs

BASE = {"text_input": "Hi", "max_tokens": 4}
GREEDY = {"model": "m", "prompt": "Hi", "max_tokens": 4, "n": 1, "temperature": 0}


def translated(body):
    return completion_request(parse_inputs(json.dumps(body).encode()), "m")


@pytest.mark.parametrize(
    "given, sent",
    [
        ({"bad_words": "", "stop_words": [""], "top_k": 0, "top_p": 0.0, "pad_id": 2}, {}),
        ({"unknown": "x", "return_context_logits": False, "beam_width": 1, "stop": False}, {}),
        ({"no_repeat_ngram_size": 0, "prompt_vocab_size": 0}, {}),
        ({"top_k": [5]}, {"top_k": 5, "temperature": 1}),
        ({"top_p": 0.5, "temperature": 0}, {"top_p": 0.5}),
        ({"random_seed": 2**64 - 1}, {"seed": -1}),
        ({"seed": 0, "min_length": 2}, {"seed": 0, "min_tokens": 2}),
        ({"sampling_param_top_k": 1, "streaming": False}, {"top_k": 1, "temperature": 1}),
        ({"sampling_param_stop": "."}, {"stop": ["."], "include_stop_str_in_output": True}),
        ({"end_id": 2}, {"stop_token_ids": [2]}),
        ({"end_id": -1}, {"ignore_eos": True}),
        ({"ignore_eos": True, "min_p": 0.1}, {"ignore_eos": True, "min_p": 0.1}),
        ({"presence_penalty": 1, "max_tokens": 4}, {"presence_penalty": 1}),
    ],
)
def test_an_input_means_the_same_in_both_places(given, sent):
    assert translated(BASE | given) == translated(BASE | {"parameters": given}) == GREEDY | sent


@pytest.mark.parametrize(
    "body, message",
    [
        ([], "Expected `object`"),
        ({"max_tokens": 4}, "text_input"),
        ({"text_input": "Hi"}, "max_tokens"),
        (BASE | {"max_tokens": 0}, "max_tokens"),
        (BASE | {"max_tokens": True}, "max_tokens"),
        (BASE | {"text_input": ["a", "b"]}, "one value, not 2"),
        (BASE | {"stream": "yes"}, "stream"),
        (BASE | {"bad_words": [1]}, "bad_words"),
        (BASE | {"bad_words": ["a"] * 257}, "<= 256"),
        (BASE | {"random_seed": 2**64}, "random_seed"),
        (BASE | {"parameters": []}, "must be an object"),
        (BASE | {"parameters": {"max_tokens": 5}}, "twice"),
        (BASE | {"unknown": None}, "unknown input"),
        (BASE | {"stop": ["."]}, "unknown input"),
        (BASE | {"stop": True}, "not supported"),
        (BASE | {"beam_width": 2}, "beam_width"),
        (BASE | {"no_repeat_ngram_size": 2}, "no_repeat_ngram_size"),
        (BASE | {"lora_task_id": 0}, "lora_task_id"),
        (BASE | {"embedding_bias_words": ["a"]}, "embedding_bias_words"),
        (BASE | {"end_id": -1, "stop_words": "."}, "end_id"),
    ],
)
def test_a_bad_input_is_a_400_that_names_it(body, message):
    with pytest.raises(RefusalError, match=message) as refusal:
        translated(body)
    assert refusal.value.status == 400
