"""What is refused, shown and passed on for a graph of several models, with no process."""

import argparse
import shlex
from pathlib import Path

import pytest

from baton.bench.serving.target_flags import servers_from
from baton.cli import bench, check
from baton.errors import BatonError
from baton.graph.plan.compatibility import check_compatible
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.launch_plan import make_plan
from baton.graph.plan.namespaces import new_suffix
from baton.graph.plan.validation import validate_graph
from baton.graph.spec.loader import parse_graph
from baton.graph.ssh.node_start import node_start
from baton.graph.supervisor.readiness import ready_message
from tests.support.plans import by_name, graph_of, plan_of

FIRST = "workers:\n  p: {role: prefill}\n  d: {role: decode}\n"
TWO = FIRST + "  p2: {role: prefill, model: big}\n  d2: {role: decode, model: big}\n"


def parsed(command, *words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(map(str, words))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FIRST + "  x: {role: prefill, model: big}", ":4: x: no decode worker of big"),
        (FIRST + "  x: {role: encode, model: big}", ":4: x: no decode or aggregated worker of big"),
        (FIRST + "  x: {role: decode, model: big, replicas: 0}", ":4: x: no worker of big could"),
        (
            "workers:\n  d: {role: decode, replicas: 0}\n  x: {role: decode, model: big}",
            ":2: d: no worker of m could",
        ),
        (
            FIRST + "  x: {role: decode, model: big, args: {namespace: dynamo}}",
            ":4: x: it would serve big at dyn://dynamo.backend.generate, where d serves m",
        ),
        (
            FIRST + "  x: {role: decode, model: big}\n"
            "frontend: {namespace-prefix: dynamo-v2}\nenv: {DYN_NAMESPACE: team}",
            ":4: x: it would serve big in the namespace team-big-.* begin with dynamo-v2",
        ),
    ],
)
def test_a_model_that_could_not_be_served_is_refused_by_a_start_and_a_check(text, message):
    with pytest.raises(BatonError, match=message) as at_start:
        check_compatible(plan_of(text, dry_run=True))
    with pytest.raises(BatonError) as at_check:
        validate_graph(graph_of(text), None, {})
    assert str(at_check.value) == str(at_start.value)


def test_a_second_name_for_the_graphs_model_may_have_no_workers_yet():
    text = FIRST + "  x: {role: decode, replicas: 0, args: {served-model-name: later}}"
    assert list(validate_graph(graph_of(text), None, {}).suffixes) == ["m", "later"]


def test_two_sets_of_weights_cannot_share_a_served_name():
    text = FIRST + "  x: {role: decode, model: big, args: {served-model-name: m}}"
    with pytest.raises(BatonError, match="model is m for the first and big"):
        validate_graph(graph_of(text), None, {})


def test_the_balancers_minimums_hold_for_each_split_model():
    balance = "balance: {ttft: 1s, itl: 9, min-decode: 2}"
    unsplit = FIRST.replace("decode}", "decode, replicas: 2}") + "  x: {role: decode, model: big}\n"
    assert "balancer" in by_name(plan_of(unsplit + balance))
    with pytest.raises(BatonError, match="min-decode is 2, but big has 1 decode workers"):
        plan_of(unsplit + "  y: {role: prefill, model: big}\n" + balance)


def test_an_encoder_serves_only_its_own_model_in_that_ones_namespace():
    plan = validate_graph(graph_of(TWO + "  e: {role: encode, model: big}"), None, {})
    encoder = f"dynamo-{new_suffix('big')}.encode.generate"
    assert by_name(plan)["e-0"].worker.endpoint == encoder
    found = [(each.settings.modality, each.settings.encode_endpoint) for each in plan.workers[:4]]
    assert found == [("text", None)] * 2 + [("multimodal", encoder)] * 2


def test_every_node_that_the_launcher_starts_chooses_the_launchers_namespaces(tmp_path):
    (tmp_path / "big").mkdir()  # a node finds this folder, and the launcher does not look
    text = f"{TWO}model: m\nnodes: {{a: {{address: 127.0.0.1}}, b: {{address: 127.0.0.1}}}}"
    launcher = make_plan(parse_graph(text, tmp_path / "g.yaml", {}), None, {})
    for node in launcher.graph.nodes.values():
        request = node_start(launcher.context, node, {}, 15).request
        plan = make_plan(request.graph({}), Hardware(2, ()), request.variables, node=node.name)
        assert plan.suffixes == {"m": "", "big": new_suffix("big")}
        assert [each.endpoint for each in plan.workers] == [
            each.endpoint for each in launcher.workers
        ]
        assert plan.workers[-1].settings.model == str(tmp_path / "big")


def test_the_ready_message_has_a_request_for_each_model():
    message = ready_message(plan_of(TWO.replace("big", '"it\'s $(x)"')))
    assert "Its models are m, it's $(x)\n" in message
    bodies = [shlex.split(line)[-1] for line in message.splitlines() if "curl" in line]
    assert [body.partition(",")[0] for body in bodies] == [
        '{"model": "m"',
        '{"model": "it\'s $(x)"',
    ]


def test_a_check_names_each_workers_model(tmp_path, capsys):
    (path := tmp_path / "g.yaml").write_text(TWO)
    check.run(parsed(check, path, "--model=small", "--gpus=0"))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "The graph g is valid. It serves 2 models with:"
    assert lines[2:] == [
        "p-0 prefill, small",
        "d-0 decode, small",
        "p2-0 prefill, big",
        "d2-0 decode, big",
    ]


@pytest.fixture
def bench_target(tmp_path):
    def target(*flags, text=TWO + "model: m"):
        Path(tmp_path, "g.yaml").write_text(text)
        arguments = parsed(bench, "--graph", tmp_path / "g.yaml", *flags)
        return servers_from(arguments, arguments.model)[0]

    return target


def test_a_benchmark_measures_the_model_that_it_is_given(bench_target):
    assert bench_target("--served-model-name=big").worker.settings.model == "big"
    assert bench_target("--model=other").worker.settings.model == "other"
    for flags, end in ([], "'big'; choose"), (["--served-model-name=x"], "'big', and not 'x'"):
        with pytest.raises(BatonError, match=f"the graph g serves 'm', {end}"):
            bench_target(*flags)
    with pytest.raises(BatonError, match="replace none"):
        bench_target("--model=other", text="workers: {d: {role: decode, model: big}}")
