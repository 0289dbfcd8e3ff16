"""One graph goes through a series of edits under load. Each test starts where the last ended."""

import contextlib
import copy
import shutil
import signal
from types import SimpleNamespace

import openai
import pytest
import yaml

from tests.support.graphs import LETTERS, group, running_graph, split
from tests.support.processes import Running, run_module
from tests.support.replies import ask
from tests.support.roles import some_cases, traffic
from tests.support.slow_tokens import A_LITTLE_SLOW
from tests.support.tiny_models import edit_weights, save_tiny_model

CASES = some_cases(6)
NAME = "chat"


@pytest.fixture(scope="module")
def graph(tmp_path_factory, tiny_model):
    # Too short a drain for a long answer, which can move only to a worker of the same weights.
    workers = split({"served-model-name": NAME, "drain-seconds": 1} | A_LITTLE_SLOW)
    with running_graph(tmp_path_factory.mktemp("apply"), tiny_model, workers) as graph:
        graph.model = NAME
        graph.content = yaml.safe_load(graph.path.read_text())
        yield graph
        print(graph.output)


@pytest.fixture(scope="module")
def new_weights(tmp_path_factory):
    """Their tokenizer differs too, in a start token that the gateway must add to a text."""
    return save_tiny_model(tmp_path_factory.mktemp("new-weights"), seed=1, start_token=True)


@contextlib.contextmanager
def editing(graph, keep=True):
    content = copy.deepcopy(graph.content)
    yield content
    graph.path.write_text(yaml.safe_dump(content, sort_keys=False))
    if keep:
        graph.content = content


def apply(graph, *flags):
    return run_module("baton", "apply", graph.path, "--state-dir", graph.state_dir, *flags)


def pids(graph):
    return {name: member.pid for name, member in graph.members().items()}


def answers(graph, cases=CASES):
    return [ask(graph, **case) for case in cases]


@contextlib.contextmanager
def unchanged_answers(graph):
    expected = answers(graph)
    with traffic(graph, CASES, clients=1) as outcomes:
        yield
    assert outcomes
    assert [outcome for index, outcome in outcomes if outcome != expected[index]] == []


def test_a_changed_flag_replaces_only_its_group(graph):
    before = pids(graph)
    assert "already matches" in apply(graph).stdout
    with editing(graph) as content:
        content["workers"]["decode"]["args"]["max-batch-size"] = 7
        content["frontend"] = {"router-temperature": 0.5}
    refused = run_module("baton", "restart", "nobody", "--state-dir", graph.state_dir)
    assert f"`baton apply {graph.path}` takes the new ones" in refused.stderr
    assert "replace decode-0: max-batch-size unset -> 7" in apply(graph, "--dry-run").stdout
    assert pids(graph) == before
    with unchanged_answers(graph):
        result = apply(graph)
    assert result.returncode == 0, result.stderr
    after = pids(graph)
    assert {name for name in after if after[name] != before.get(name)} == {"decode-0.1", "frontend"}
    assert "decode-0" not in after
    assert "--max-batch-size=7" in graph.process_of("decode-0.1").cmdline()
    assert "--router-temperature=0.5" in graph.process_of("frontend").cmdline()
    assert graph.is_split()
    refused = run_module("baton", "restart", "nobody", "--state-dir", graph.state_dir)
    assert "has changed" not in refused.stderr


def test_each_answer_is_wholly_from_the_old_weights_or_the_new(graph, new_weights):
    cases = [*CASES, {"prompt": "a text", "max_tokens": 20, **LETTERS}]
    long = [{"prompt": [5, 6], "max_tokens": 200, "ignore_eos": True, "stream": True, **LETTERS}]
    old, old_long = answers(graph, cases), answers(graph, long)
    with editing(graph) as content:
        content["model"] = new_weights
    with traffic(graph, cases, clients=1) as outcomes, traffic(graph, long, clients=2) as streams:
        result = apply(graph)
    assert result.returncode == 0, result.stderr
    new, whole = answers(graph, cases), [*old_long, *answers(graph, long)]
    assert sum(first != second for first, second in zip(old, new, strict=True)) > 3
    assert [each for index, each in outcomes if each not in (old[index], new[index])] == []
    assert whole[0] != whole[1]
    assert [each for _, each in streams if each not in whole] == []
    assert graph.is_split()
    assert graph.metrics("decode-0.2").value("baton_kv_transfers_total", outcome="recomputed") == 0


def test_a_second_model_is_added_beside_the_running_workers(graph, tiny_model):
    before = pids(graph)
    with editing(graph) as content:
        args = {"served-model-name": "second"}
        content["workers"]["second"] = group("aggregated", args, model=str(tiny_model))
    with unchanged_answers(graph):
        result = apply(graph)
    assert "serve the model second\n  add second-0\n" in result.stdout, result.stderr
    assert before.items() < pids(graph).items()
    second = SimpleNamespace(complete=lambda *a, **k: graph.complete(*a, **k, model="second"))
    assert answers(second) != answers(graph)


def test_a_request_waits_for_its_own_model_while_another_serves(graph):
    graph.process_of("second-0").kill()
    graph.wait_for_output("| ERROR Restarting in 0.5 s: second-0 was killed")
    try:
        assert graph.complete([5], max_tokens=1, model="second").usage.completion_tokens == 1
    except openai.InternalServerError as error:  # the start took longer than a request waits
        assert error.response.headers["Retry-After"]
    graph.wait_for_state("second-0", "ready")


def test_a_file_that_cannot_be_applied_changes_nothing(graph):
    before = graph.members()
    with unchanged_answers(graph):
        graph.path.write_text("workers:\n  decode: {role: decod}\n")
        result = apply(graph)
        assert (result.returncode, f"{graph.path}:2" in result.stderr) == (1, True)
        with editing(graph, keep=False) as content:
            content["frontend"]["host"] = "127.0.0.2"
        result = apply(graph)
        assert (result.returncode, "`frontend.host` needs a full" in result.stderr) == (1, True)
    assert graph.members() == before


def test_weights_that_fail_to_load_leave_the_old_ones_serving(graph, new_weights, tmp_path):
    broken = shutil.copytree(new_weights, tmp_path / "broken")
    edit_weights(broken, lambda tensors: tensors.pop("model.norm.weight"))
    before = graph.members()
    with editing(graph, keep=False) as content:
        content["model"] = str(broken)
    with unchanged_answers(graph):
        result = apply(graph)
    assert result.returncode == 1
    assert "model.norm.weight" in result.stderr
    assert "The graph serves as it did before" in result.stderr
    assert graph.members() == before


def test_an_interrupted_apply_is_undone_or_goes_on_and_can_be_run_again(graph):
    before = pids(graph)
    with editing(graph) as content:
        del content["workers"]["second"]
        content["workers"]["decode"]["replicas"] = 2
    command = ("baton", "apply", graph.path, "--state-dir", graph.state_dir)
    with unchanged_answers(graph):
        with Running(*command) as applying:
            applying.wait_for_output("Starting decode-1")
            applying.process.send_signal(signal.SIGINT)
            assert applying.wait(30) == 1
            assert "serves as it did before" in applying.output
        assert pids(graph) == before
        with Running(*command) as applying:
            applying.wait_for_output("Starting decode-1")
            applying.process.kill()
        assert apply(graph).returncode == 0
    assert pids(graph).keys() ^ before.keys() == {"second-0", "decode-1"}
    with pytest.raises(openai.NotFoundError):
        graph.complete([5], model="second")
    scaled = run_module("baton", "scale", "decode", 1, "--state-dir", graph.state_dir)
    assert scaled.stdout == "decode: removed decode-1\n"


@pytest.mark.parametrize(("group", "worker"), [("second", "second-0"), ("decode", "decode-0.1")])
def test_the_log_of_a_group_has_the_workers_that_an_apply_removed(graph, group, worker):
    assert f"{worker} " in run_module("baton", "logs", group, "--state-dir", graph.state_dir).stdout
