"""SmolVLM through Dynamo, against `transformers`."""

import io
import json
import subprocess

import PIL.Image
import pytest
import torch
import yaml
from transformers import Idefics3ForConditionalGeneration

from tests.support.doc_examples import example
from tests.support.graphs import group, running_graph, unsplit
from tests.support.media import data_url, parts
from tests.support.processes import ROOT
from tests.support.replies import ask
from tests.support.tiny_vision import SMOLVLM, UNTILED, picture, reference_processor

FIRST, SECOND = picture(1, (320, 240)), picture(2, (200, 300))
CHATS = [
    [("user", [FIRST, "Describe this image."])],
    [
        ("system", "Be brief."),
        ("user", ["Look: ", SECOND, "Ready?"]),
        ("assistant", "Yes."),
        ("user", [FIRST, "How does this one differ?"]),
    ],
    [("user", ["Name a colour."])],
]
LENGTH = 8


def messages_of(chat, image_part):
    def part(item):
        return {"type": "text", "text": item} if isinstance(item, str) else image_part(item)

    return [
        {"role": role, "content": said if isinstance(said, str) else list(map(part, said))}
        for role, said in chat
    ]


@pytest.fixture(scope="module")
def expected():
    """For each chat, the text and the tokens of prompt and answer. No code of Baton's helps."""
    processor = reference_processor(SMOLVLM)
    model = Idefics3ForConditionalGeneration.from_pretrained(SMOLVLM, dtype=torch.float32)
    answers = []
    for chat in CHATS:
        messages = messages_of(chat, lambda _: {"type": "image"})
        files = [item for _, said in chat for item in said if isinstance(item, bytes)]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        pictures = [PIL.Image.open(io.BytesIO(data)) for data in files]
        inputs = processor(text=prompt, images=pictures or None, return_tensors="pt", **UNTILED)
        output = model.generate(
            **inputs,
            max_new_tokens=LENGTH,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        length = inputs["input_ids"].shape[1]
        tokens = output.sequences[0, length:]
        logprobs = [step[0].log_softmax(-1).max().item() for step in output.logits]
        answers.append((processor.decode(tokens, skip_special_tokens=True), length, logprobs))
    return answers


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    content = yaml.safe_load((ROOT / "graphs" / "multimodal.yaml").read_text())
    workers = {name: group(**keys) for name, keys in content["workers"].items()}
    folder = tmp_path_factory.mktemp("multimodal")
    with running_graph(folder, content["model"], workers, content["frontend"]) as graph:
        yield graph


def check_answers(graph, expected):
    for chat, (text, length, logprobs) in zip(CHATS, expected, strict=True):
        messages = messages_of(chat, lambda data: parts("", data_url(data))[0])
        fields = {"messages": messages, "max_tokens": LENGTH, "logprobs": True}
        reply = ask(graph, chat="", stream=len(chat) > 1, **fields)
        (said,) = reply.choices
        assert (said.text, reply.prompt_tokens) == (text, length)
        assert reply.completion_tokens == len(logprobs)
        chosen = [token[0] for token in said.logprobs]
        assert chosen == pytest.approx(logprobs[: len(chosen)], abs=2e-3) and chosen
    graph.wait_until_idle()


def images(graph, name):
    metrics = graph.metrics(name)
    sources = ("encoded", "cached", "transferred")
    return [metrics.value("baton_images_total", source=source) for source in sources]


def test_three_workers_answer_as_transformers_does_and_encode_each_image_once(shipped, expected):
    check_answers(shipped, expected)
    assert images(shipped, "encode-0") == [2, 1, 0]
    assert images(shipped, "prefill-0") == [0, 1, 2]
    assert images(shipped, "decode-0") == [0, 0, 0]
    assert shipped.metrics("decode-0").value("baton_prompt_tokens_total", source="computed") == 0


def test_the_example_in_the_docs(shipped):
    code = example("guides/clients.md", "Send images", "sh")
    command = ["bash", "-c", code.replace("http://127.0.0.1:8000", shipped.url)]
    ran = subprocess.run(command, capture_output=True, env={"PATH": "/usr/bin:/bin"}, check=True)
    assert "red" in json.loads(ran.stdout)["choices"][0]["message"]["content"].lower()


def test_one_aggregated_worker_answers_as_transformers_does(tmp_path, expected):
    workers = unsplit({"enable-multimodal": True, "mm-processor-kwargs": UNTILED})
    with running_graph(tmp_path, SMOLVLM, workers) as graph:
        check_answers(graph, expected)
        assert images(graph, "worker-0") == [2, 1, 0]
