"""Graphs that the whole session shares. A test leaves them as it found them."""

import os
from pathlib import Path

import pytest

from tests.support.graphs import SMOL, running_graph, split, unsplit
from tests.support.parrot import save_parrot


@pytest.fixture(scope="session")
def split_graph(tmp_path_factory):
    with running_graph(tmp_path_factory.mktemp("split"), SMOL, split()) as graph:
        yield graph


@pytest.fixture(scope="session")
def unsplit_graph(tmp_path_factory):
    with running_graph(tmp_path_factory.mktemp("unsplit"), SMOL, unsplit()) as graph:
        yield graph


# A template that differs from the tokenizer's. The parsers follow from its tools and its tags.
_PARROT_TEMPLATE = (
    "{% for tool in tools or [] %}tool {{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}{{ message.role }}> {{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ '\\n' }}{% endfor %}"
    "assistant>{% if opens_reasoning %}<think>{% endif %}"
)


def _parrot_graph(folder, workers):
    (folder / "chat.jinja").write_text(_PARROT_TEMPLATE)
    args = {
        "logits-processor": "tests.support.parrot:factory",
        "custom-jinja-template": "chat.jinja",
    }
    paths = (os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2]))
    env = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    return running_graph(folder, save_parrot(folder / "model"), workers(args), env=env)


@pytest.fixture(scope="session")
def split_parrot(tmp_path_factory):
    with _parrot_graph(tmp_path_factory.mktemp("split-parrot"), split) as graph:
        yield graph


@pytest.fixture(scope="session")
def unsplit_parrot(tmp_path_factory):
    with _parrot_graph(tmp_path_factory.mktemp("unsplit-parrot"), unsplit) as graph:
        yield graph
