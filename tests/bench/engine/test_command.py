import json
import re
from pathlib import Path
from unittest.mock import Mock

import pytest

from baton.bench import baseline
from baton.bench.engine.command import main
from baton.bench.engine.roofline import matrix_shapes
from baton.bench.engine.timer import EngineTimer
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
    assert (report["tensor_parallel_size"], report["share"]) == (1, None)
    assert generation["total_output_tokens"] == 15
    assert len(generation["seconds"]) == len(generation["peer_seconds"]) == 2


@pytest.mark.slow
def test_it_times_one_ranks_share_and_says_so(tiny_model, tmp_path, capsys):
    path, config = tmp_path / "engine.json", read_config(Path(tiny_model), tiny_model)
    more = ["--tensor-parallel-size", "2", "--greedy-only", "--json", str(path)]
    # The pool holds four whole contexts, which leaves no spare block for each of four streams.
    assert main(["--model", tiny_model, "--context", "9", "2000", *SMALL, *more]) == 0
    output = capsys.readouterr().out
    assert "one rank's share of 2, without collectives" in output
    assert "no decode step at context 2000, batch 4: the KV pool is too small" in output
    assert re.search(r"this rank's weights .*engine at batch 1, context 2000: [\d.]+ times", output)
    report = json.loads(path.read_text())
    kv_heads, tokens = config.num_kv_heads // 2, report["engine"]["num_blocks"] * 32
    assert (report["format"], report["tensor_parallel_size"]) == ("baton-bench-engine-share", 2)
    assert report["share"] == {
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "dtype": "float32",
        "kv_heads": kv_heads,
        "kv_pool_bytes": tokens * config.num_hidden_layers * 2 * kv_heads * config.head_size * 4,
    }
    whole = sum(outputs * inputs for outputs, inputs in matrix_shapes(config)) * 4
    assert report["floors"]["weight_bytes"] == pytest.approx(whole / 2, rel=0.01)
    assert read_profile(path).size == 2


@pytest.mark.slow
def test_a_size_that_does_not_fit_is_refused_with_those_that_do(capsys):
    assert main(["--shape", "smollm2-135m", "--tensor-parallel-size", "2"]) == 1
    assert "the sizes that do are 1, 3, 9" in capsys.readouterr().err


def test_a_share_has_no_peer(capsys):
    flags = "--shape smollm2-135m --tensor-parallel-size 3 --peer transformers"
    assert main(flags.split()) == 1
    assert "--peer runs the whole model" in capsys.readouterr().err


async def test_a_share_is_timed_on_tokens_that_it_has_embeddings_for():
    client = Mock(info=Mock(vocab_size=100), submit=Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        await EngineTimer(client, 4).prefill_rate([[1000]])
    assert set(client.submit.call_args.args[0].prompt) == set(range(25))


def test_a_ranks_floor_repeats_the_kv_heads_that_do_not_go_round(tmp_path):
    write_shape("smollm2-135m", tmp_path)
    shapes = matrix_shapes(read_config(tmp_path, "smollm2-135m"), 9)
    assert (shapes[0], shapes[1], shapes[-1]) == ((3 * 64, 576), (576, 64), (5462, 576))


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
    ("name", "parameters"),
    [
        ("llama-3.1-8b", 8_030_261_248),
        ("llama-3.1-70b", 70_553_706_496),
        ("smollm2-135m", 134_515_008),
    ],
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
