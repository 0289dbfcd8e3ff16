"""`baton scale`, `restart` and `down` on one machine. The last test stops the graph."""

import pytest

from tests.support.graphs import running_graph, split
from tests.support.processes import run_module, wait_until_gone
from tests.support.replies import ask
from tests.support.roles import give, roles_of, some_cases, traffic


@pytest.fixture(scope="module")
def graph(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("live")
    workers = split()
    workers["broken"] = workers["decode"] | {"replicas": 0, "env": {"PYTHONHOME": "/nowhere"}}
    with running_graph(folder, tiny_model, workers) as graph:
        yield graph
        print(graph.output)


def command(graph, *words):
    return run_module("baton", *words, "--state-dir", graph.state_dir)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (("scale", "decode", 0), "no worker would be left to decode"),
        (("scale", "decode", -1), "0 to 256 workers"),
        (("restart", "decod"), "did you mean"),
        (("scale", "broken", 1), "broken-0 exited with status 1"),
    ],
)
def test_a_refusal_changes_nothing(graph, words, reason):
    before = graph.members()
    result = command(graph, *words)
    assert result.returncode == 1
    assert reason in result.stderr
    assert graph.members() == before


def test_no_request_fails_while_groups_are_restarted_and_scaled(graph):
    cases = some_cases(6)
    expected = [ask(graph, **case) for case in cases]
    before = graph.members()
    with traffic(graph, cases, clients=1) as outcomes:
        assert command(graph, "restart", "decode").stdout == "decode: restarted decode-0\n"
        after = graph.members()
        assert after.keys() == before.keys()
        assert {name for name in after if after[name].pid != before[name].pid} == {"decode-0"}
        assert after["decode-0"].state == "ready"

        assert command(graph, "restart", "frontend").stdout == "frontend: restarted frontend\n"
        last = graph.members()
        assert {name for name in last if last[name].pid != after[name].pid} == {"frontend"}
        assert graph.is_split()

        assert command(graph, "scale", "prefill", 2).stdout == "prefill: added prefill-1\n"
        give(graph, "prefill-1", "decode")
        assert command(graph, "scale", "decode", 0).stdout == "decode: removed decode-0\n"
        assert "without prefill-1" in command(graph, "scale", "prefill", 1).stderr
    assert len(outcomes) > len(cases)
    assert [outcome for index, outcome in outcomes if outcome != expected[index]] == []


def test_a_worker_that_is_started_again_keeps_its_new_role(graph):
    graph.process_of("prefill-1").kill()
    graph.wait_for_output("prefill-1 was killed")
    graph.wait_for_state("prefill-1", "ready")
    assert roles_of(graph) == {"prefill-0": "prefill", "prefill-1": "decode"}


def test_down_returns_once_nothing_is_left(graph):
    family = graph.family()
    assert command(graph, "down").returncode == 0
    assert graph.members() == {}
    assert graph.wait(5) == 0
    wait_until_gone(family)
    assert "no graph is running" in command(graph, "down").stderr
