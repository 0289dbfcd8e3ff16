"""Three folders are served, none of which Dynamo could read as it is."""

import openai
import pytest
import torch
from tokenizers import Tokenizer

from tests.support.folders import copy_model, take_tensors, to_vocab_and_merges
from tests.support.graphs import LETTERS, running_graph, split, unsplit
from tests.support.tiny_models import (
    EOS_TOKEN_ID,
    VOCAB_SIZE,
    edit_config,
    edit_json,
    save_tiny_model,
)

A, B, PADDED = 67, 68, VOCAB_SIZE + 5
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
LIGHT = {"engine-client": "in-process", "num-kv-blocks": 64}


def base_model(folder):
    """No template, older files, padded rows, and an end token that only the tokenizer names."""
    save_tiny_model(folder, vocab_size=VOCAB_SIZE + 16)
    to_vocab_and_merges(folder)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    torch.save(take_tensors(folder), folder / "pytorch_model.bin")
    (folder / "generation_config.json").unlink()
    edit_config(folder, eos_token_id=None)
    return folder


def fine_tune(folder):
    """Named templates, two end tokens, and a third for which the model has no row."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|late|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    templates = [
        {"name": "default", "template": "{{ bos_token }}{{ messages[0].content }}"},
        {"name": "tool_use", "template": "{{ messages[0].content }}{{ tools[0].function.name }}!"},
    ]
    config = {"chat_template": templates, "eos_token": "<|late|>", "bos_token": None}
    edit_json(folder / "tokenizer_config.json", **config)
    edit_json(folder / "special_tokens_map.json", bos_token={"content": "<|im_start|>"})
    edit_json(folder / "generation_config.json", eos_token_id=[EOS_TOKEN_ID, B])
    return folder


def bare_model(folder):
    """The least that a folder can hold."""
    for name in ("tokenizer_config.json", "generation_config.json"):
        (folder / name).unlink()
    edit_config(folder, eos_token_id=None, architectures=None)
    return folder


def only(graph, token, **options):
    return graph.complete("Hi", max_tokens=3, extra_body={"allowed_token_ids": [token]}, **options)


def reasons(graph, *tokens):
    return [only(graph, token).choices[0].finish_reason for token in tokens]


def assert_completes_and_refuses_chat(graph):
    answer = graph.complete("Hello", max_tokens=4, extra_body=LETTERS)
    assert (answer.usage.prompt_tokens, len(answer.choices[0].text)) == (5, 4)
    for options in ({}, {"stream": True}, {"tools": [TOOL]}):
        with pytest.raises(openai.BadRequestError, match=r"no chat template.*--custom-jinja"):
            graph.chat("Hello", **options)
    graph.wait_until_idle()


def assert_follows_a_guide(graph):
    guide = {"guided_choice": ["yes", "no"]}
    choice = graph.complete("Hi", max_tokens=20, extra_body=guide).choices[0]
    assert choice.text in ("yes", "no") and choice.finish_reason == "stop"


def test_an_old_base_model_split(tmp_path):
    with running_graph(tmp_path, base_model(tmp_path / "model"), split(LIGHT)) as graph:
        assert graph.is_split()
        assert_completes_and_refuses_chat(graph)
        assert reasons(graph, EOS_TOKEN_ID, A) == ["stop", "length"]
        assert_follows_a_guide(graph)
        padded = only(graph, PADDED, logprobs=2)
        assert (padded.choices[0].text, padded.usage.completion_tokens) == ("", 3)


def test_a_bare_folder_unsplit(tiny_model, tmp_path):
    model = bare_model(copy_model(tiny_model, tmp_path / "model"))
    with running_graph(tmp_path, model, unsplit(LIGHT)) as graph:
        assert_completes_and_refuses_chat(graph)
        assert reasons(graph, EOS_TOKEN_ID) == ["length"]
    assert "The model has no end token" in graph.output


def test_a_fine_tune(tiny_model, tmp_path):
    model = fine_tune(copy_model(tiny_model, tmp_path / "model"))
    with running_graph(tmp_path, model, unsplit(LIGHT)) as graph:
        chats = [graph.chat("Hello", max_tokens=1, **more) for more in ({}, {"tools": [TOOL]})]
        assert [chat.usage.prompt_tokens for chat in chats] == [1 + len("Hello"), len("Hellof!")]
        assert reasons(graph, EOS_TOKEN_ID, B, A) == ["stop", "stop", "length"]
        assert_follows_a_guide(graph)
        with pytest.raises(openai.BadRequestError, match=f"the prompt has token id {VOCAB_SIZE};"):
            graph.complete("Hi<|late|>", max_tokens=1)
