"""Every target keeps the models of a graph apart."""

from pathlib import Path

import pytest

from baton.frontend.settings import FrontendSettings
from baton.graph.plan.launch_plan import make_plan
from baton.graph.plan.namespaces import new_suffix, serves
from baton.graph.spec.loader import parse_graph
from baton.settings.engine_choice import EngineChoice
from baton.settings.resolve import resolve
from baton.settings.schema.flags import parse
from tests.support.graphs import unsplit
from tests.support.rendering import AWKWARD, SPANNING, as_started, render, write_graph

OPERATOR = {"DYN_NAMESPACE": "team", "DYN_NAMESPACE_PREFIX": "team"}
TEAM = {"DYN_NAMESPACE": "team"}
WORKERS = {
    "e": {"role": "encode"},
    "d": {"role": "decode"},
    "e2": {"role": "encode", "model": AWKWARD},
    "p2": {"role": "prefill", "model": AWKWARD},
    "d2": {"role": "decode", "model": AWKWARD},
    "d3": {"role": "decode", "model": "text"},
}


def frontend_of(pods, injected=None):
    return parse(
        FrontendSettings, *as_started(pods["frontend"]["containers"][0], injected=injected)
    )


@pytest.mark.parametrize(("target", "update"), [("kubernetes", ""), ("dynamo", "-1a2b")])
def test_each_models_pods_have_a_namespace_and_encoder_of_their_own(tmp_path, target, update):
    """`update` is the suffix by which the operator parts the two sides of a rolling update."""
    injected = OPERATOR | {"DYN_NAMESPACE_WORKER_SUFFIX": "1a2b"} if update else {}
    pods = render(write_graph(tmp_path, workers=WORKERS, env={} if update else TEAM), target).pods
    started = {name: as_started(pods[name]["containers"][0], injected=injected) for name in WORKERS}
    workers = {name: resolve(*started[name], EngineChoice("builtin", "a test")) for name in WORKERS}
    second, third = f"team-{new_suffix(AWKWARD)}", f"team-{new_suffix('text')}"
    assert {name: worker.endpoint for name, worker in workers.items()} == {
        "e": "team.encode.generate",
        "d": f"team{update}.backend.generate",
        "e2": f"{second}.encode.generate",
        "p2": f"{second}{update}.prefill.generate",
        "d2": f"{second}{update}.backend.generate",
        "d3": f"{third}{update}.backend.generate",
    }
    encoders = [workers[name].settings.encode_endpoint for name in ("d", "p2", "d2", "d3")]
    assert encoders == [workers["e"].endpoint, *[workers["e2"].endpoint] * 2, None]
    assert workers["d2"].served_model_name == AWKWARD
    frontend = frontend_of(pods, injected)
    assert all(serves(frontend, worker.settings.namespace) for worker in workers.values())


@pytest.mark.parametrize(("discovery", "prefix"), [({}, "team"), ({"etcd": "etcd:2379"}, None)])
def test_one_model_gets_a_prefix_only_in_an_etcd_of_its_own(tmp_path, discovery, prefix):
    graph = write_graph(tmp_path, workers=unsplit(), env=TEAM, discovery=discovery)
    assert frontend_of(render(graph, "kubernetes").pods).namespace_prefix == prefix


def test_a_second_model_may_span_nodes_under_the_operator(tmp_path):
    workers = unsplit() | {"w": SPANNING["workers"]["w"] | {"model": "big"}}
    pods = render(write_graph(tmp_path, nodes=SPANNING["nodes"], workers=workers), "dynamo").pods
    argv, _ = as_started(pods["w"]["containers"][0], injected=OPERATOR)
    assert f"--namespace=team-{new_suffix('big')}" in argv


def test_a_groups_folder_keeps_its_name_in_a_job_and_is_noted_for_pods(tmp_path):
    (tmp_path / "beside").mkdir()
    workers = {"a": {"role": "decode", "model": "hub"}, "b": {"role": "decode", "model": "beside"}}
    graph = write_graph(tmp_path, model=None, workers=workers)
    text = render(graph, "slurm").text.split("END_OF_GRAPH")[1].removeprefix("'")
    plan = make_plan(parse_graph(text, Path("/dev/fd/63"), {}), None, {})
    assert [(worker.served_model_name, worker.settings.model) for worker in plan.workers] == [
        ("hub", "hub"),
        ("beside", str(tmp_path / "beside")),
    ]
    notes = [line for line in render(graph, "kubernetes").notes.splitlines() if "folder" in line]
    assert notes == ["note: The model 'beside' is a folder: put it into the image, or mount it."]
