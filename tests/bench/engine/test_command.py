import json
import re
from pathlib import Path

import pytest

from baton.bench import baseline
from baton.bench.engine.command import main
from baton.bench.engine.roofline import matrix_shapes
from baton.bench.jobs import ModelOptions
from baton.bench.shapes import SHAPES, write_shape
from baton.bench.workloads.prompts import load_tokenizer
from baton.bench.workloads.synthetic import MultiTurn
from baton.bench.workloads.workload import closed_loop
from baton.contract import EngineSpec, InProcessClient, Request, Sampling, Stopping, assemble
from baton.engines.builtin.models.registry import read_config
from baton.errors import BatonError
from baton.planner.profile import read_profile

SMALL = ["--batch", "1", "4", "--steps", "4", "--prompts", "2", "--prompt-tokens", "20", "90"]


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.slow
def test_it_reports_each_figure(tiny_model, tmp_path, capsys):
    path = tmp_path / "engine.json"
    more = ["--peer", "transformers", "--generate", "3", "10-30", "5", "--json", str(path)]
    assert main(["--model", tiny_model, "--context", "9", "50", *SMALL, *more]) == 0
    output = capsys.readouterr().out
    assert len(re.findall(r"decode step, context 50, batch [14], .*: [\d.]+ ms", output)) == 4
    assert len(re.findall(r"prefill, 2 prompts of 20 to 90, .*: [\d,]+ tokens/s", output)) == 2
    assert len(re.findall(r"floor, matrix products .*engine: ", output)) == 3
    assert "transformers, batch 3, 10 to 30 in, 5 out: " in output
    report = json.loads(path.read_text())
    (generation,) = report["generation"]
    assert (report["format"], report["version"]) == ("baton-bench-engine", 1)
    assert (len(report["decode"]), list(report["floors"]["products_ms"])) == (8, ["1", "4"])
    prompts = [(step["tokens"], step["streams"]) for step in report["prompt_steps"]]
    assert prompts[3:] == [(496, 0), (1500, 0), (16, 1), (64, 1), (256, 1), (496, 1), (511, 1)]
    assert read_profile(path).times.step(2, 100, [(0, 100)]) > 0
    assert generation["total_output_tokens"] == 15
    assert len(generation["seconds"]) == len(generation["peer_seconds"]) == 2


@pytest.mark.slow
def test_a_context_that_does_not_fit_is_an_error(tiny_model, capsys):
    assert main(["--model", tiny_model, "--context", "5000", *SMALL]) == 1
    assert "the context holds 2048 tokens" in capsys.readouterr().err


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
async def test_the_peer_does_the_same_work_as_the_engine(tiny_model, load_format):
    prompts = [list(range(10, 50)), [70, 80, 90]]
    options = {"model": tiny_model, "device": "cpu", "load_format": load_format}
    tokens, times = baseline.generate(baseline.load_model(ModelOptions(**options)), prompts, 12)
    assert len(times) == 12
    spec = EngineSpec("baton.engines.builtin.factory:create", options | {"handoff": False})
    client = await InProcessClient.start(spec)
    try:
        for prompt, expected in zip(prompts, tokens.tolist(), strict=True):
            request = Request(str(len(prompt)), tuple(prompt), Sampling(0), Stopping(12))
            assert list((await assemble(client.submit(request))).choices[0].token_ids) == expected
    finally:
        await client.close()


def test_the_peer_never_batches_a_turn_with_the_one_before():
    workload = closed_loop(MultiTurn(conversations=2, turns=2).sample(0), 8)
    assert list(baseline.batches(workload)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("name", "parameters"), [("llama-3.1-8b", 8_030_261_248), ("smollm2-135m", 134_515_008)]
)
def test_a_shape_has_its_models_size_and_the_floor_multiplies_by_all_of_it(
    name, parameters, tmp_path
):
    write_shape(name, tmp_path)
    config = read_config(tmp_path, name)
    shapes = matrix_shapes(config)
    norms = (2 * config.num_hidden_layers + 1) * config.hidden_size
    if not config.tie_word_embeddings:
        shapes.append(shapes[-1])  # the embedding, which is looked up and not multiplied by
    assert sum(outputs * inputs for outputs, inputs in shapes) + norms == parameters
    assert load_tokenizer(str(tmp_path)).get_vocab_size() == SHAPES[name]["vocab_size"]


def test_a_shape_never_overwrites_a_model(tiny_model):
    with pytest.raises(BatonError, match="is not empty"):
        write_shape("smollm2-135m", Path(tiny_model))
