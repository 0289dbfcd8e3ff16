"""The rewriting of requests and chunks, without a server. e2e/gateway has it on real graphs."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models

from baton.gateways.chunks.stops import stop_mender
from baton.gateways.chunks.token_bytes import text_and_bytes
from baton.gateways.fields import limits, structure
from baton.gateways.fields.body import Fields
from baton.gateways.fields.rules import apply_rules
from baton.gateways.refusal import RefusalError
from baton.gateways.routes import CHAT, COMPLETIONS
from baton.runtime.gateway_link import ModelInfo

SMALL = ModelInfo(max_seq_len=2048, takes_images=True)


def fields_of(**values):
    return Fields(json.dumps(values).encode())


def test_an_ordinary_request_keeps_its_bytes():
    body = b'{ "model":"m", "prompt":"", "stop":" ", "top_p":0.90, "stream":true, "echo":false }'
    fields = Fields(body)
    assert apply_rules(COMPLETIONS, fields) == [] and fields.encode() is body


@pytest.mark.parametrize(
    "given, sent",
    [
        ({"stop": ["", "a", None]}, {"stop": ["a"]}),
        ({"guided_json": {}}, {"guided_json": {}}),
        ({"structured_outputs": {"json": {}}}, {"guided_json": {}}),
        ({"logprobs": 0}, {"logprobs": 0}),
        ({"logprobs": False}, {}),
        ({"best_of": 3, "n": 3}, {"n": 3}),
        ({"priority": 4}, {"nvext": {"agent_hints": {"priority": -4}}}),
        ({"max_completion_tokens": 4}, {"max_tokens": 4}),
        ({"structured_outputs": {"choice": ["a"], "json": None}}, {"guided_choice": ["a"]}),
        ({"response_format": {"type": "json_object"}}, {"guided_json": {"type": "object"}}),
    ],
)
def test_a_completions_field_is_rewritten(given, sent):
    fields = fields_of(**given)
    apply_rules(COMPLETIONS, fields)
    assert json.loads(fields.encode()) == sent


def test_what_the_frontend_forgives_is_read_and_the_rest_is_refused():
    assert Fields(b'{"prompt": "a\nb\xff"}').get("prompt") == "a\nb\N{REPLACEMENT CHARACTER}"
    for body in (b'{"echo": true', b"[]", b"", b'{"a": "\\ud800"}', b'{"a":' + b"[" * 10**5):
        with pytest.raises(RefusalError, match="not a JSON object"):
            Fields(body)


def test_two_guides_are_refused():
    with pytest.raises(RefusalError, match="one constraint"):
        apply_rules(CHAT, fields_of(structured_outputs={"regex": "a"}, guided_regex="b"))


@pytest.mark.parametrize(
    "stops, text, taken, keeps, expected",
    [
        (["rd", "wo"], " wo", "rd", False, " "),
        (["wo", "rd"], " ", "wo", False, " "),
        (["rd", "wor"], " wo", "rd", False, " "),
        (["ord", "word"], " w", "ord", False, " "),
        (["rd", "wo"], " word", "rd", True, " wo"),
    ],
)
def test_the_first_stop_string_ends_the_text(stops, text, taken, keeps, expected):
    mender = stop_mender(fields_of(stop=stops, include_stop_str_in_output=keeps))
    chunk = {"choices": [{"text": text, "finish_reason": "stop"}], "nvext": {"stop_reason": taken}}
    mender.mend(chunk)
    assert chunk == {"choices": [{"text": expected, "finish_reason": "stop"}]}


def test_the_bytes_of_sentencepiece_tokens_add_up_to_their_text():
    pieces = ["▁a", "<0xE6>", "<0x9D>", "<0xB1>", "▁", "é"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    spelled = [byte for token in range(6) for byte in text_and_bytes(tokenizer, token)[1]]
    assert bytes(spelled).decode() == " a東 é"


def test_brackets_and_quotes_in_text_do_not_count_as_structure():
    structure.check_structure(json.dumps({"prompt": '["{' * structure.MAX_ITEMS}).encode())
    for many in (
        [[]] * structure.MAX_ITEMS,
        [""] * structure.MAX_ITEMS,
        [0] * (structure.MAX_VALUES + 1),
    ):
        with pytest.raises(RefusalError, match="more than the limit"):
            structure.check_structure(json.dumps({"prompt": many}).encode())


def test_an_image_is_no_text_and_a_long_context_allows_more():
    size = 3 * limits.FREE_TEXT
    image = {"type": "image_url", "image_url": {"url": "data:" + "A" * size}}
    limits.check_text(fields_of(messages=[{"role": "user", "content": [image]}]), SMALL)
    with pytest.raises(RefusalError, match="text only"):
        limits.check_text(fields_of(messages=[{"content": [image]}]), ModelInfo(max_seq_len=2048))
    text = fields_of(messages=[{"role": "user", "content": "data:" + "A" * size}])
    limits.check_text(text, ModelInfo(max_seq_len=size // 4))
    with pytest.raises(RefusalError, match="maximum context length is 2048"):
        limits.check_text(text, SMALL)


def test_text_cannot_pass_for_an_image():
    disguised = {"type": "image", "source": "A" * 2 * limits.FREE_TEXT}
    call = {"type": "tool_use", "input": {"content": [disguised]}}
    for given in (
        {"messages": [disguised | {"role": "user"}]},
        {"messages": [{"role": "assistant", "content": [call]}]},
        {"messages": [{"content": [{"type": "input_audio", "input_audio": disguised}]}]},
        {"tools": [{"content": [disguised]}]},
    ):
        with pytest.raises(RefusalError, match="maximum context length"):
            limits.check_text(fields_of(**given), SMALL)


def test_options_count_once_for_each_prompt():
    vocabulary = list(range(262_144))
    limits.check_options(fields_of(prompt=[1, 2, 3], allowed_token_ids=vocabulary))
    with pytest.raises(RefusalError, match="allowed_token_ids is too large"):
        limits.check_options(fields_of(prompt=["a", "b", "c"], allowed_token_ids=vocabulary))
