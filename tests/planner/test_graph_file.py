import argparse

import pytest

from baton.cli import check
from baton.errors import BatonError
from baton.graph.spec.document import load
from baton.graph.spec.problems import Problems

LIGHT = "--gpus 4 --ttft 2s --itl 50ms --requests 4 --unsplit-tokens 512"
UNEQUAL = "--gpus 6 --ttft 3s --itl 16ms --pause 30ms --phase 20 2 2000 100 --unsplit-tokens 2048"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.yaml"


@pytest.fixture
def written(run_plan, path):
    def run(flags, *files, model="some/model"):
        run_plan(flags, "--write-graph", path, "--model", model, "--step-times", *files)
        return load(path.read_text(), str(path), {}, [], Problems())[0]

    return run


@pytest.fixture
def checked(path, capsys):
    def run(gpus):
        parser = argparse.ArgumentParser()
        check.add_arguments(parser)
        check.run(
            parser.parse_args([str(path), "--gpus", str(gpus)], argparse.Namespace(state_dir=None))
        )
        return capsys.readouterr().out

    return run


def test_an_unsplit_graph_has_its_budget_and_what_was_measured(written, made_up, checked):
    graph = written(f"{LIGHT} --num-kv-blocks 99", made_up(2, quantization="fp8", dtype="auto"))
    args = {"engine": "builtin", "quantization": "fp8", "max-num-tokens": 512}
    args |= {"max-batch-size": 256, "num-kv-blocks": 99}
    group = {"role": "aggregated", "replicas": 2, "gpus": 2, "args": args}
    assert graph["workers"] == {"aggregated": group}
    assert checked(4).count("aggregated, 2 GPUs") == 2


def test_a_split_graph_has_each_roles_size_and_no_short_steps(written, made_up, checked):
    graph = written(UNEQUAL, made_up(2), made_up(4))
    args = {"engine": "builtin", "max-num-tokens": 8192, "max-batch-size": 256}
    assert graph["workers"] == {
        "prefill": {"role": "prefill", "replicas": 1, "gpus": 2, "args": args},
        "decode": {"role": "decode", "replicas": 1, "gpus": 4, "args": args},
    }
    assert "balance" not in graph
    assert "decode, 4 GPUs" in checked(6)


def test_a_balanced_graph_has_the_rules_that_were_simulated(written, made_up, checked):
    flags = "--gpus 8 --ttft 2s --itl 30ms --pause 100ms --unsplit-tokens 8192 --max-batch-size 16"
    flags += " --phase 60 5 4000 20 --phase 60 5 100 300 --cool-down-seconds 1"
    graph = written(flags, made_up(2))
    assert graph["balance"] == {"ttft": "2000ms", "itl": "30ms", "cool-down-seconds": 1}
    assert "balancer" in checked(8)


def test_a_graph_from_a_cpus_step_times_asks_for_no_gpu(written, made_up, checked):
    group = written(LIGHT, made_up(2, engine={"device": "cpu"}))["workers"]["aggregated"]
    assert (group["args"]["device"], group["args"]["tensor-parallel-size"]) == ("cpu", 2)
    assert "GPU" not in checked(0)


@pytest.mark.parametrize("model", ["1.10", "null", "a: b #c", "${HOME}/m", "é\nport: 1", "*x"])
def test_a_models_name_stays_text(written, model):
    assert written(LIGHT, "h100-llama-3.1-8b", model=model)["model"] == model


def test_it_never_overwrites_a_file(written, path, capsys):
    path.write_text("mine")
    with pytest.raises(BatonError, match=r"graph\.yaml exists"):
        written(LIGHT, "h100-llama-3.1-8b")
    assert path.read_text() == "mine"
    assert "Simulated" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--write-graph {0}", "needs --model"),
        ("--model m", "only for --write-graph"),
        ("--write-graph {0} --model m --json {0}", "different files"),
        ("--write-graph {0}/graph.yaml --model m", "cannot write"),
        ("--write-graph {0} --model m --itl 1ms", "no layout is recommended"),
    ],
)
def test_no_graph_is_written_after_a_refusal(run_plan, path, flags, message):
    with pytest.raises(BatonError, match=message):
        run_plan(f"{LIGHT} --step-times h100-llama-3.1-8b {flags.format(path)}")
    assert not path.exists()
