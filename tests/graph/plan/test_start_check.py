"""What `baton check` finds that a worker would refuse as it starts."""

import pytest

from baton.errors import BatonError
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.start_check import check_starts
from baton.graph.plan.validation import validate_graph
from tests.support.plans import graph_of
from tests.support.processes import environment


def check(keys, gpus=(), is_here=True):
    graph = graph_of(f"workers:\n  w: {{role: aggregated, {keys}}}")
    plan = validate_graph(graph, Hardware(1, gpus), environment())
    return check_starts(plan, for_this_machine=is_here)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("dyn-tool-call-parser: hermez", "did you mean 'hermes'.*llama3_json"),
        ("reasoning-parser: hermes", "Dynamo has no 'hermes'.*deepseek_r1"),
        ("health-check-payload: {token_ids: 5}", "not a request"),
        ("health-check-payload: {token_ids: []}", "0 tokens"),
        ("health-check-payload: {sampling_options: {temperature: -1}}", "temperature"),
    ],
)
def test_what_any_machine_would_refuse(args, words):
    with pytest.raises(BatonError, match=rf":\d: w: .*{words}"):
        check(f"args: {{{args}}}", is_here=False)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("engine: trtllm", "TensorRT-LLM is not installed"),
        ("device: 'cuda:1'", "too few GPUs"),
    ],
)
def test_a_graph_for_another_machine_passes_with_a_warning(monkeypatch, args, words):
    monkeypatch.setattr("baton.settings.engine_choice._is_installed", lambda: False)
    assert check(f"args: {{{args}}}", ("0",), is_here=False) == []
    (warning,) = check(f"args: {{{args}}}", ("0",))
    assert words in warning


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("dump-config-to: /dev/null/d", "cannot write"),
        ("logits-processor: 'absent:factory'", "No module named 'absent'"),
    ],
)
def test_what_only_this_machine_would_refuse(args, words):
    check(f"args: {{{args}}}", ("0",), is_here=False)
    with pytest.raises(BatonError, match=words):
        check(f"args: {{{args}}}", ("0",))


def test_a_dump_may_go_into_folders_that_are_not_there_yet(tmp_path):
    assert check(f"args: {{engine: builtin, dump-config-to: '{tmp_path}/a/b/c.json'}}") == []


def test_a_processor_is_looked_for_with_the_groups_variables(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import atexit\natexit.register(print, 'bye')\nprint('loaded', end='')\nfactory = 1"
    )
    args = "engine: builtin, logits-processor: 'mine:factory'"
    path = environment()["PYTHONPATH"]
    with pytest.raises(BatonError, match="must be a function"):
        check(f"env: {{PYTHONPATH: '{tmp_path}:{path}'}}, args: {{{args}}}")
