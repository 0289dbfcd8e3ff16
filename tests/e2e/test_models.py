"""Two split models behind one port. They have one shape, so only routing keeps their KV apart."""

import json
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.gateways.runpod.main import _served_models
from baton.graph.plan.namespaces import new_suffix
from baton.runtime.fetch import fetch
from baton.runtime.state import StateDir
from tests.support.graphs import LETTERS, group, running_graph
from tests.support.processes import run_module, wait_until
from tests.support.tiny_models import save_tiny_model

# A model is a folder beside the graph, and its groups are named after it.
MODELS = ("zebra", "ant")
PROMPT = list(range(67, 93)) * 3
TOKENS = 12


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, model in enumerate(MODELS):
        save_tiny_model(folder / model, seed=seed)
    workers = {
        "zebra-prefill": group("prefill"),
        "zebra-decode": group("decode"),
        "ant-prefill": group("prefill", model="ant"),
        "ant-decode": group("decode", model="ant"),
    }
    # Outside the default namespace, a frontend finds the second model only by its prefix.
    with running_graph(folder, "zebra", workers, env={"DYN_NAMESPACE": "team"}) as running:
        yield running


def baton(graph, *words):
    return run_module("baton", *words, "--state-dir", graph.state_dir)


def reference(graph, model):
    folder, letters = graph.path.parent / model, torch.tensor(LETTERS["allowed_token_ids"])
    network, tokens = AutoModelForCausalLM.from_pretrained(folder), list(PROMPT)
    for _ in range(TOKENS):
        logits = network(torch.tensor([tokens])).logits[0, -1]
        tokens.append(int(letters[logits[letters].argmax()]))
    return AutoTokenizer.from_pretrained(folder).decode(tokens[len(PROMPT) :])


def ask(graph, model):
    """The text, and the names of the workers that prefilled and decoded it."""
    extra = LETTERS | {"nvext": {"extra_fields": ["worker_id"]}}
    answer = graph.complete(PROMPT, model=model, max_tokens=TOKENS, extra_body=extra)
    names = {member.worker_id: name for name, member in graph.members().items()}
    used = answer.nvext["worker_id"]
    prefill, decode = (names[used.get(f"{role}_worker_id")] for role in ("prefill", "decode"))
    return answer.choices[0].text, prefill, decode


def counts(graph, name, **labels):
    return [
        graph.metrics(f"{model}-decode-0").value(name, model=model, **labels) for model in MODELS
    ]


def test_each_model_hands_off_within_its_pair_and_gives_its_own_answer(graph):
    expected = {model: reference(graph, model) for model in MODELS}
    assert expected["zebra"] != expected["ant"]
    before = counts(graph, "baton_kv_transfers_total", outcome="ok")
    for model in MODELS:
        assert ask(graph, model) == (expected[model], f"{model}-prefill-0", f"{model}-decode-0")
    assert counts(graph, "baton_kv_transfers_total", outcome="ok") == [n + 1 for n in before]
    assert counts(graph, "baton_kv_transfers_total", outcome="recomputed") == [0, 0]
    graph.wait_until_idle()


def test_the_ready_message_ps_and_prometheus_name_the_models(graph):
    assert "Its models are zebra, ant" in graph.output
    expected = {f"{model}-{role}-0": model for model in MODELS for role in ("prefill", "decode")}
    rows = json.loads(baton(graph, "ps", "--json").stdout)
    assert {row["name"]: row["model"] for row in rows} == expected | {"frontend": None}
    head, _, *lines = (line.split() for line in baton(graph, "ps").stdout.splitlines())
    assert {line[0]: line[head.index("MODEL")] for line in lines} == expected
    targets = json.loads((graph.state_dir / "prometheus-targets.json").read_text())
    labels = [target["labels"] for target in targets if "model" in target["labels"]]
    assert {each["worker"]: each["model"] for each in labels} == expected


def test_another_models_decoder_does_not_stand_in_for_the_last_one(graph):
    for words in ("scale", "ant-decode", 0), ("role", "ant-decode-0", "prefill"):
        result = baton(graph, *words)
        assert result.returncode == 1
        assert "decode for ant;" in result.stderr
    assert baton(graph, "scale", "ant-decode", 1).stdout == "ant-decode (ant): no change\n"


def test_a_worker_that_changes_its_role_stays_with_its_model(graph):
    zebra, ant = ask(graph, "zebra"), ask(graph, "ant")
    assert baton(graph, "role", "ant-prefill-0", "decode").stdout.startswith(
        "ant-prefill-0 (ant): prefill -> decode"
    )
    graph.wait_for_output(f"to decode, at dyn://team-{new_suffix('ant')}.backend.generate")
    assert (ask(graph, "zebra"), ask(graph, "ant")[0]) == (zebra, ant[0])
    assert baton(graph, "role", "ant-prefill-0", "prefill").returncode == 0
    wait_until(lambda: ask(graph, "ant") == ant, "the model to be split again")


def test_a_benchmark_and_clear_cache_reach_only_the_model_that_they_name(graph):
    flags = ("bench", "--requests=2", "--input-tokens=40", "--output-tokens=4")
    assert "serves 'zebra', 'ant'; choose one" in baton(graph, *flags).stderr
    zebra, ant = counts(graph, "baton_generated_tokens_total")
    result = baton(graph, *flags, "--served-model-name=ant")
    assert result.returncode == 0, result.stderr
    after = counts(graph, "baton_generated_tokens_total")
    assert after[0] == zebra
    assert after[1] > ant
    cleared = baton(graph, "clear-cache", "ant").stdout.splitlines()
    assert [line.partition(":")[0] for line in cleared] == ["ant-prefill-0", "ant-decode-0"]


def test_tritons_routes_take_each_model_by_its_name_and_guess_none(graph):
    def generate(model):
        body = {"text_input": "Hello", "max_tokens": 8, "temperature": 0}
        url = f"{graph.url}/v2/models/{model}/generate"
        return fetch(url, 60, json.dumps(body), {"Content-Type": "application/json"})

    texts = [json.loads(generate(model)[1])["text_output"] for model in MODELS]
    own = [graph.complete("Hello", model=model, max_tokens=8).choices[0].text for model in MODELS]
    assert texts == [f"Hello{text}" for text in own]
    assert texts[0] != texts[1]
    assert generate("ensemble")[0] == 404


async def test_runpods_default_model_is_the_first_of_the_graph(graph):
    running = SimpleNamespace(url=graph.url, state_dir=StateDir(graph.state_dir))
    assert await _served_models(running) == list(MODELS)
