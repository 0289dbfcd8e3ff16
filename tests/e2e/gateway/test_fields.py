"""Requests as clients really send them, on the default port of a graph like Llama 3's."""

import json
import resource

import pytest
from tokenizers import Tokenizer

from tests.support.gateways import GatewayClient
from tests.support.graphs import LETTERS, running_graph, split
from tests.support.parrot import say
from tests.support.tiny_models import VOCAB_SIZE, edit_json, save_tiny_model

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
START, A = "<|im_start|>", 67
WORD = " word0"  # one token, with the id VOCAB_SIZE
TEMPLATE = (
    "{% for message in messages %}{% if message.content == 'twice' %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{{ message.content }}{% endfor %}"
)
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def user(content):
    return [{"role": "user", "content": content}]


class Door(GatewayClient):
    def __init__(self, graph):
        super().__init__(graph.port, key=None)
        self.graph = graph

    def send(self, path, **fields):
        prompt = {"prompt": "hello"} if path == COMPLETIONS else {"messages": user("hello")}
        usual = {"model": self.graph.model, "max_tokens": 4, "temperature": 0}
        return self.post(path, usual | prompt | fields)

    def answer(self, path, **fields):
        reply = self.send(path, **fields)
        assert reply.status == 200, reply.body
        return reply.json()

    def text(self, path, **fields):
        (choice,) = self.answer(path, **fields)["choices"]
        return choice["text"] if path == COMPLETIONS else choice["message"]["content"]

    def error(self, path, status=400, **fields):
        reply = self.send(path, **fields)
        assert reply.status == status, reply.body
        return reply.json()["error"]


@pytest.fixture(scope="module")
def door(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    model = save_tiny_model(folder / "model", start_token=True, vocab_size=VOCAB_SIZE + 1)
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.add_tokens([WORD])
    tokenizer.save(f"{model}/tokenizer.json")
    edit_json(folder / "model/tokenizer_config.json", chat_template=TEMPLATE)
    with running_graph(folder, model, split({"engine-client": "in-process"})) as graph:
        yield Door(graph)


@pytest.fixture(scope="module")
def hello(door):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(door.graph.model).encode("hello")


def test_a_text_prompt_gets_one_start_token_on_every_door(door, hello):
    assert len(hello) == 6
    expected = door.answer(COMPLETIONS, prompt=hello, logprobs=0, **LETTERS)["choices"]
    for prompt in ("hello", f"{START}hello", ["hello"]):
        answer = door.answer(COMPLETIONS, prompt=prompt, logprobs=0, **LETTERS)
        assert (answer["choices"], answer["usage"]["prompt_tokens"]) == (expected, 6)
    assert door.answer(COMPLETIONS, add_special_tokens=False)["usage"]["prompt_tokens"] == 5
    assert door.answer(CHAT)["usage"]["prompt_tokens"] == 5
    inputs = {"text_input": "hello", "max_tokens": 1, "return_num_input_tokens": True}
    assert door.post("/v2/models/ensemble/generate", inputs).json()["num_input_tokens"] == 6
    assert door.sentences(["hello"], max_length=9) == [door.text(COMPLETIONS, max_tokens=9)]


def test_an_echo_shows_the_clients_text_and_scores_the_start_token_too(door):
    (choice,) = door.answer(COMPLETIONS, echo=True, logprobs=1, max_tokens=0)["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("hello", [START, *"hello"])
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 3, 4]


def test_a_prompt_is_truncated_from_either_side(door, hello):
    for side, kept in ((None, hello[-3:]), ("right", hello[:3])):
        cut = door.answer(COMPLETIONS, truncate_prompt_tokens=3, truncation_side=side, logprobs=0)
        assert cut["choices"] == door.answer(COMPLETIONS, prompt=kept, logprobs=0)["choices"]


def test_tokenize_and_detokenize(door, hello):
    tokenized = door.post("/tokenize", {"prompt": "hello", "return_token_strs": True}).json()
    expected = {"count": 6, "max_model_len": 2048, "tokens": hello, "token_strs": [START, *"hello"]}
    assert tokenized == expected
    assert door.post("/tokenize", {"messages": user("hello")}).json()["tokens"] == hello[1:]
    assert door.post("/detokenize", {"tokens": hello}).json() == {"prompt": f"{START}hello"}
    assert door.post("/detokenize", {"tokens": [9999]}).json()["error"]["param"] == "tokens"
    assert door.post("/tokenize", {"model": "other", "prompt": "a"}).status == 404


def test_anthropics_count_is_that_of_a_request(split_parrot):
    parrot = Door(split_parrot)
    tools = [{"name": "weather", "description": "Today's", "input_schema": {"type": "object"}}]
    usage = parrot.answer(MESSAGES, tools=tools)["usage"]
    total = usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    assert parrot.answer(f"{MESSAGES}/count_tokens", tools=tools) == {"input_tokens": total}
    assert parrot.answer(f"{MESSAGES}/count_tokens")["input_tokens"] < total
    guess = parrot.send(f"{MESSAGES}/count_tokens", model="another")
    assert guess.status == 200 and "estimate" in guess.headers["Warning"]


def test_the_count_of_a_response_is_that_of_a_request(door):
    body = {"model": door.graph.model, "input": "hello there"}
    counted = door.graph.client.responses.input_tokens.count(**body)
    assert (counted.input_tokens, counted.object) == (len("hello there"), "response.input_tokens")


def test_reasoning_can_be_left_out(split_parrot):
    fields = {"messages": user(say("<think>a</think>b")), "max_tokens": 9}
    said = [Door(split_parrot).answer(CHAT, include_reasoning=i, **fields) for i in (True, False)]
    messages = [answer["choices"][0]["message"] for answer in said]
    assert [(m["content"], m.get("reasoning_content")) for m in messages] == [
        ("b", "a"),
        ("b", None),
    ]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_fields_that_the_frontend_lacks_work(door, path):
    assert door.text(path, logit_bias={str(A): 100}) == "aaaa"
    assert door.text(path, structured_outputs={"regex": "xyz"}) == "xyz"
    assert "a" not in door.text(path, logit_bias={str(A): 100}, bad_words=["a"])
    assert door.text(path, top_p=0, temperature=2, **LETTERS) == door.text(path, **LETTERS)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_empty_default_and_harmless_values_change_nothing(door, path):
    idle = {
        **{name: [] for name in ("stop", "tools", "allowed_token_ids", "functions", "bad_words")},
        **dict.fromkeys(("seed", "tool_choice", "kv_transfer_params", "anything"), None),
        **dict.fromkeys(("use_beam_search", "echo", "store", "return_token_ids"), False),
        **dict.fromkeys(("safety_identifier", "prompt_cache_key", "request_id", "user"), "a"),
        "priority": 0,
        "length_penalty": 1.0,
        "best_of": 1,
        "logit_bias": {},
        "suffix": "",
        "stream_options": {"include_usage": True},
    }
    reply = door.send(path, **idle)
    assert reply.status == 200 and "Warning" not in reply.headers, reply.body
    assert reply.json()["choices"] == door.answer(path)["choices"]


@pytest.mark.parametrize(
    "path, name, value",
    [
        (COMPLETIONS, "suffix", "end"),
        (COMPLETIONS, "logit_bias", {"50256": -100}),
        (CHAT, "verbosity", "low"),
        (CHAT, "web_search_options", {}),
        (CHAT, "modalities", ["audio"]),
        (CHAT, "tools", [TOOL]),
    ],
)
def test_a_field_without_effect_gets_a_warning(door, path, name, value):
    reply = door.send(path, **{name: value})
    assert reply.status == 200 and reply.headers["Warning"].startswith(f'299 baton "{name} ')
    if name == "tools":
        door.graph.wait_for_output("A request has tools, but the model's chat template does not")


@pytest.mark.parametrize(
    "name, value",
    [
        *(("use_beam_search", True), ("length_penalty", 2), ("chat_template", "x"), ("nope", 1)),
        *(("functions", [TOOL["function"]]), ("logit_bias", {"5": 101}), ("logit_bias", [5])),
        *(("temperature", "hot"), ("max_tokens", -1), ("seed", 2**63), ("logprobs", 3)),
        *(("structured_outputs", {"structural_tag": "x"}), ("truncate_prompt_tokens", 2)),
        *(("tool_choice", [1]), ("priority", 2**40), ("nvext", {"prefill_worker_id": 5})),
    ],
)
def test_any_other_field_is_refused_by_name(door, name, value):
    error = door.error(CHAT, **{name: value})
    assert name in error["message"] and error["type"] == "invalid_request_error"


@pytest.mark.parametrize("stop", [["rd", "wo"], ["wo", "rd"], ["rd", "wor"]])
def test_the_first_stop_string_in_a_token_ends_the_answer(door, stop):
    fields = {"stop": stop, "allowed_token_ids": [VOCAB_SIZE]}
    assert [door.text(path, **fields) for path in (CHAT, COMPLETIONS)] == [" ", " "]
    body = door.send(COMPLETIONS, stream=True, **fields).body
    chunks = [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " "
    assert b"nvext" not in body


@pytest.mark.parametrize("skips", [None, False])
def test_each_token_of_a_character_has_its_own_byte_and_nothing_else_changes(door, skips):
    def logprobs(port):
        fields = {"model": door.graph.model, "messages": user("hello"), "guided_regex": "東a"}
        fields |= {"logprobs": True, "top_logprobs": 20, "skip_special_tokens": skips}
        reply = GatewayClient(port, key=None).post(CHAT, fields | {"temperature": 0})
        return reply.json()["choices"][0]["logprobs"]["content"]

    def comparable(entry):
        is_part = entry["token"] == "\N{REPLACEMENT CHARACTER}"
        tops = [comparable(top) for top in entry.get("top_logprobs", ())[:20]]
        return entry | {"top_logprobs": tops} | ({"bytes": None} if is_part else {})

    ours, theirs = logprobs(door.port), logprobs(int(door.graph.bare_url.rpartition(":")[2]))
    assert [entry["bytes"] for entry in ours[:4]] == [[230], [157], [177], [97]]
    assert list(map(comparable, ours[:4])) == list(map(comparable, theirs[:4]))
    assert [entry["token"] for entry in ours[4:]] == ["<|im_end|>" if skips is False else ""]
    assert all(top["bytes"] != [239, 191, 189] for each in ours for top in each["top_logprobs"])


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_request_beyond_the_context_has_openais_error(door, path):
    long = {"prompt": "x" * 2999} if path == COMPLETIONS else {"messages": user("x" * 3000)}
    for fields in (long, long | {"stream": True}):
        reply = door.send(path, **fields).json()
        assert reply["error"]["code"] == "context_length_exceeded"
        words = "This model's maximum context length is 2048 tokens. However, you requested 3000 "
        assert reply["error"]["message"].startswith(words)
        assert reply["details"] == {"type": "context_length", "limit": 2048, "actual": 3000}


def test_anthropics_route_says_that_a_prompt_is_too_long(door):
    assert "requested 2050 tokens" in door.error(MESSAGES, max_tokens=2045)["message"]
    assert "prompt is too long" in door.error(MESSAGES, messages=user("x" * 3000))["message"]


@pytest.mark.parametrize("path", [CHAT, MESSAGES, "/tokenize"])
def test_a_templates_refusal_has_its_words(door, path):
    assert door.error(path, messages=user("twice"))["message"].endswith(": roles must alternate")
    door.graph.wait_for_output("roles must alternate")


def test_a_refused_image_address_is_named(door):
    image = {"type": "image_url", "image_url": {"url": f"{door.url}/cat.png"}}
    assert "--allow-private-media-urls" in door.error(CHAT, messages=user([image]))["message"]


def test_a_worker_refuses_what_was_read_with_another_tokenizer(door):
    body = {"model": door.graph.model, "prompt": [5], "max_tokens": 4}
    reply = door.post(COMPLETIONS, body, {"x-dynamo-meta-baton-tokenizer-digest": "other"})
    assert reply.status == 400 and "another model's tokenizer" in reply.json()["message"]
    door.graph.wait_until_idle()


def test_hostile_bodies_are_refused_under_a_cap_on_memory(door):
    """Each would take the frontend gigabytes, and a process that passes its cap dies."""
    bodies = [
        ({"bad_words_token_ids": [[5]] * 10**6}, 413, "limit"),
        ({"bad_words_token_ids": [[5]] * 10**5}, 400, "bad_words_token_ids"),
        ({"cache_salt": "s" * 10**7}, 400, "cache_salt"),
        ({"nvext": {"cache_salt": "s" * 10**6}}, 400, "cache_salt"),
        ({"user": "u" * 10**7}, 400, "user"),
        ({"prompt": "a b " * 7_500_000}, 400, "maximum context length"),
        ({"prompt": ["a b " * 250_000] * 30}, 413, "characters"),
    ]
    processes = [door.graph.process_of(name) for name in ("frontend", "frontend-gateway")]
    limits = [process.rlimit(resource.RLIMIT_DATA) for process in processes]
    try:
        for process, (_, hard) in zip(processes, limits, strict=True):
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 400 * 2**20, hard))
        for fields, status, cause in bodies:
            assert cause in door.error(COMPLETIONS, status, **fields)["message"]
        assert "context length" in door.error(CHAT, messages=user("a b " * 7_500_000))["message"]
        assert door.post("/tokenize", {"prompt": "a b " * 1_500_000}).status == 400
        assert door.post("/v1/embeddings", {"input": [[5]] * 10**6}).status == 413
        assert door.send(COMPLETIONS).status == 200
    finally:
        for process, limit in zip(processes, limits, strict=True):
            process.rlimit(resource.RLIMIT_DATA, limit)
