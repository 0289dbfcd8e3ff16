"""`prompt_logprobs` and `echo` from a split graph, through a gateway and without one."""

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.gateways import GatewayClient, running_gateway
from tests.support.graphs import LETTERS, openai_client
from tests.support.parrot import say
from tests.support.tiny_models import EOS_TOKEN_ID

TEXTS = ["A prompt that is longer than a block, so that the cache could hold it.", "東京 é", "x"]
ROUNDING = 1e-4


@pytest.fixture(scope="module")
def gateway(tiny_graph):
    """The one on the printed port."""
    return GatewayClient(tiny_graph.port)


@pytest.fixture(scope="module")
def complete(gateway, tiny_model):
    """A completion's JSON, through the gateway."""

    def post(prompt, **fields):
        body = {"model": tiny_model, "prompt": prompt, "temperature": 0} | fields
        reply = gateway.post("/v1/completions", body)
        assert reply.status == 200, reply.body
        return reply.json()

    return post


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def reference(tiny_model):
    """The logprobs of every token in the vocabulary, after each of the given ones."""
    model = AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)
    return lambda token_ids: model(torch.tensor([token_ids])).logits[0].log_softmax(dim=1)


def check_positions(positions, token_ids, rows, alternatives):
    assert positions[0] is None
    for position, token_id, row in zip(positions[1:], token_ids[1:], rows[:-1], strict=True):
        listed = {token_id, *row.topk(alternatives).indices.tolist()}
        expected = {str(each): row[each].item() for each in listed}
        actual = {key: entry["logprob"] for key, entry in position.items()}
        assert actual == pytest.approx(expected, abs=ROUNDING)


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("as_ids", [False, True], ids=["texts", "ids"])
def test_echo_as_an_evaluation_harness_asks(complete, tokenizer, reference, as_ids, max_tokens):
    texts = [*TEXTS, "hi" + complete("hi", max_tokens=2)["choices"][0]["text"]]  # a greedy one
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "seed": 1234}
    answer = complete(prompts if as_ids else texts, **options)
    assert [choice["index"] for choice in answer["choices"]] == [0, 1, 2, 3]
    for choice, text, prompt in zip(answer["choices"], texts, prompts, strict=True):
        rows, logprobs = reference(prompt), choice["logprobs"]
        assert choice["text"].startswith(text) and (max_tokens or choice["text"] == text)
        assert {len(values) for values in logprobs.values()} == {len(prompt) + max_tokens}
        (first, *values), (first_top, *tops) = logprobs["token_logprobs"], logprobs["top_logprobs"]
        assert first is None and first_top is None
        targets = prompt[1:] + [rows[-1].argmax().item()] * max_tokens
        expected = [rows[index, target].item() for index, target in enumerate(targets)]
        assert values == pytest.approx(expected, abs=ROUNDING)
        # This is how a harness tells whether greedy decoding would have given a token.
        is_greedy = [value == max(top.values()) for value, top in zip(values, tops, strict=True)]
        assert is_greedy == [rows[index].argmax() == each for index, each in enumerate(targets)]
    assert answer["usage"]["prompt_tokens"] == sum(map(len, prompts))
    assert answer["usage"]["completion_tokens"] == max_tokens * len(prompts)
    assert "nvext" not in answer


def test_tokens_are_named_by_id_on_request(complete):
    options = {"max_tokens": 1, "logprobs": 3, "return_tokens_as_token_ids": True}
    generated = complete([80], **options)["choices"][0]["logprobs"]
    token_id = int(generated["tokens"][0].removeprefix("token_id:"))
    scored = complete([80, token_id], echo=True, **options)["choices"][0]["logprobs"]
    assert scored["tokens"][:2] == ["token_id:80", *generated["tokens"]]
    assert scored["top_logprobs"][1] == pytest.approx(generated["top_logprobs"][0], abs=ROUNDING)


def test_offsets_count_characters(complete):
    (choice,) = complete("a東b", echo=True, logprobs=0, max_tokens=2, **LETTERS)["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 1, 2, 3, 4]
    assert choice["logprobs"]["tokens"][4:] == list(choice["text"][2:])


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_answer_that_ends_at_once_keeps_its_prompt(complete, max_tokens):
    options = {"echo": True, "logprobs": 1, "allowed_token_ids": [EOS_TOKEN_ID]}
    (choice,) = complete("hi", max_tokens=max_tokens, **options)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("hi", "stop" if max_tokens else "length")
    assert len(choice["logprobs"]["token_logprobs"]) == 2 + max_tokens


def test_echo_alone_scores_nothing_and_uses_the_cache(complete):
    plain, echoed = [
        complete(TEXTS[0], max_tokens=4, echo=echo, **LETTERS) for echo in (False, True)
    ]
    (choice,) = plain["choices"]
    assert echoed["choices"] == [choice | {"text": TEXTS[0] + choice["text"]}]
    assert echoed["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    assert echoed.keys() == plain.keys()


def test_a_stream_has_each_choices_prompt_once(gateway, complete, tiny_model, tokenizer, reference):
    options = {"echo": True, "logprobs": 3, "n": 2, "temperature": 1, "seed": 5, "max_tokens": 9}
    extra = LETTERS | {"prompt_logprobs": 1, "stop": list("abcdefgh")}
    whole = complete(TEXTS[:2], **options, **extra)["choices"]
    with gateway.openai() as client:
        chunks = client.completions.create(
            model=tiny_model, prompt=TEXTS[:2], stream=True, extra_body=extra, **options
        )
        pieces = [choice.model_dump() for chunk in chunks for choice in chunk.choices]
    assert len(whole) == 4 and "stop" in [choice["finish_reason"] for choice in whole]
    for index, choice in enumerate(whole):
        first, *rest = own = [piece for piece in pieces if piece["index"] == index]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert choice["text"].startswith(TEXTS[index // 2])
        values = [value for piece in own for value in piece["logprobs"]["token_logprobs"]]
        assert values == pytest.approx(choice["logprobs"]["token_logprobs"], abs=ROUNDING)
        prompt = tokenizer.encode(TEXTS[index // 2], add_special_tokens=False)
        for positions in (first["prompt_logprobs"], choice["prompt_logprobs"]):
            check_positions(positions, prompt, reference(prompt), 1)
        assert not any("prompt_logprobs" in piece for piece in rest)


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
def test_a_chat_has_its_prompts_logprobs(gateway, tiny_model, tokenizer, reference, stream):
    messages = [{"role": "user", "content": "Hi"}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    options = {"n": 2, "max_tokens": 3, "stream": stream, "extra_body": {"prompt_logprobs": 1}}
    with gateway.openai() as client:
        answer = client.chat.completions.create(model=tiny_model, messages=messages, **options)
        first, *rest = [part.model_dump() for part in (answer if stream else [answer])]
    positions = first["prompt_logprobs"]
    check_positions(positions, prompt, reference(prompt), 1)
    pairs = zip(positions[1:], prompt[1:], strict=True)
    spelled = "".join(position[str(token_id)]["decoded_token"] for position, token_id in pairs)
    assert tokenizer.decode(prompt[0]) + spelled == text
    assert not any("prompt_logprobs" in part or "nvext" in part for part in rest)


def test_a_streamed_tool_call_keeps_them(split_parrot):
    call = '<tool_call>{"name": "greet", "arguments": {}}</tool_call>'
    body = {
        "model": split_parrot.model,
        "messages": [{"role": "user", "content": say(call)}],
        "tools": [{"type": "function", "function": {"name": "greet"}}],
        "stream": True,
        "extra_body": {"prompt_logprobs": 0},
    }
    chunks = [chunk.model_dump() for chunk in split_parrot.client.chat.completions.create(**body)]
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"
    assert sum("prompt_logprobs" in chunk for chunk in chunks) == 1


def test_an_aggregated_worker_gives_what_a_split_pair_does(split_parrot, unsplit_parrot):
    def logprobs(graph):
        _, *positions = graph.chat(say("ab"), extra_body={"prompt_logprobs": 2}).prompt_logprobs
        return [{key: entry["logprob"] for key, entry in each.items()} for each in positions]

    expected = [pytest.approx(each, abs=ROUNDING) for each in logprobs(split_parrot)]
    assert len(expected) > 20 and logprobs(unsplit_parrot) == expected


def test_without_a_gateway_they_are_in_nvext_and_prefill_computes_them(tiny_graph, reference):
    def computed_on_decode():
        return tiny_graph.metrics("decode-0").value("baton_prompt_tokens_total", source="computed")

    prompt, before = list(range(100, 170)), computed_on_decode()
    fields = {"prompt_logprobs": 1, "nvext": {"extra_fields": ["prompt_logprobs"]}}
    request = {"model": tiny_graph.model, "prompt": prompt, "max_tokens": 3}
    with openai_client(tiny_graph.bare_url) as bare:
        for client in (bare, bare, tiny_graph.client):  # cold, warm, and through the gateway too
            answer = client.completions.create(**request, extra_body=fields | LETTERS)
            check_positions(answer.nvext["prompt_logprobs"], prompt, reference(prompt), 1)
        assert computed_on_decode() == before
        with pytest.raises(openai.BadRequestError, match="echo works only through Baton's gateway"):
            bare.completions.create(**request, echo=True, logprobs=1)


def test_a_guarded_gateway_answers_alike_even_before_the_open_one(gateway, tiny_graph, tmp_path):
    body = {"model": tiny_graph.model, "prompt": "hi", "temperature": 0, "max_tokens": 3, **LETTERS}
    asked = [{"echo": True}, {"prompt_logprobs": 1}, {"echo": True, "logprobs": 2, "max_tokens": 0}]

    def choices(door):
        return [door.post("/v1/completions", body | each).json()["choices"] for each in asked]

    with running_gateway(tmp_path, [tiny_graph.bare_url, tiny_graph.url]) as guarded:
        # It takes the two in turns, so each request goes both ways.
        assert choices(guarded) == choices(guarded) == choices(gateway)


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt_logprobs": 21}, "between 0 and 20"),
        ({"prompt_logprobs": -1, "echo": True, "logprobs": 1}, "-1"),
        ({"echo": "yes"}, "boolean"),
        ({"prompt": "x" * 100, "prompt_logprobs": 20, "n": 128}, "the limit is 262,144"),
        ({"prompt": [5, 70000], "echo": True}, "0 to 258"),
    ],
)
def test_a_refusal_keeps_its_status_and_cause(gateway, tiny_model, fields, words, stream):
    body = {"model": tiny_model, "prompt": "hi", "max_tokens": 1, "stream": stream} | fields
    reply = gateway.post("/v1/completions", body)
    assert reply.status == 400 and words in reply.body.decode()


def test_one_bad_prompt_fails_a_whole_list(gateway, tiny_graph):
    body = {"model": tiny_graph.model, "prompt": [[5], [5, 70000]], "echo": True, "max_tokens": 0}
    reply = gateway.post("/v1/completions", body)
    assert reply.status == 400 and b"0 to 258" in reply.body
    tiny_graph.wait_until_idle()
