"""`--to dynamo`, held to Dynamo's CRD and to what its operator makes of the resource."""

from importlib import metadata

import jsonschema
import pytest

from baton.errors import BatonError
from tests.support.dynamo_crd import check_deployment
from tests.support.graphs import unsplit
from tests.support.rendering import SPANNING, render, validate, write_graph


def spanning(group="w", **keys):
    return {"nodes": SPANNING["nodes"], "workers": {group: SPANNING["workers"]["w"] | keys}}


def deployment_of(folder, *flags, **keys):
    return render(write_graph(folder, **keys), "dynamo", *flags).manifests[-1]


@pytest.fixture
def largest(tmp_path):
    """Every field that Baton writes, with the most components and the longest names."""
    (tmp_path / "engine.yaml").write_text("max_batch_size: 3\n")
    other = {"served-model-name": "other", "extra-engine-args": "engine.yaml"}
    vision = {"served-model-name": "vision", "modality": "multimodal"}
    workers = spanning("s" * 16)["workers"] | {
        "P_" * 31: {"role": "prefill", "replicas": 256, "image": "other:1"},
        "7": {"role": "encode", "args": vision},
        "vision": {"role": "aggregated", "args": vision},
    }
    workers |= {f"w{n}": {"role": "aggregated", "replicas": n, "args": other} for n in range(20)}
    keys = {"name": "é.G" * 30, "image": "mine:1", "secrets": ["HF_TOKEN"], "gateway": {}}
    return deployment_of(
        tmp_path, "--rdma=rdma/ib", nodes=SPANNING["nodes"], workers=workers, **keys
    )


@pytest.mark.slow
def test_the_largest_graph_is_admitted(largest):
    validate(largest)
    components = largest["spec"]["components"]
    assert len(components) == 25
    assert {item["type"] for item in components} == {"frontend", "worker", "prefill", "decode"}
    versions = {item["runtimeVersionOverride"] for item in components}
    assert versions == {metadata.version("ai-dynamo-runtime")}


@pytest.mark.parametrize(
    "change",
    [
        {"componentType": "worker"},
        {"type": "encode"},
        {"type": "frontend"},
        {"name": "w_1"},
        {"name": "FRONTEND"},
        {"name": "s" * 17},
        {"replicas": -1},
        {"runtimeVersionOverride": "v1.6.1"},
        {"sharedMemorySize": "8GB"},
        {"multinode": {"nodeCount": 1}},
        {"podTemplate": {"spec": {"containers": [{"name": "worker", "image": "mine:1"}]}}},
    ],
    ids=str,
)
def test_the_check_catches_a_wrong_field(tmp_path, change):
    deployment = deployment_of(tmp_path, name="long-graph", **SPANNING)
    check_deployment(deployment)
    deployment["spec"]["components"][1] |= change
    with pytest.raises((jsonschema.ValidationError, AssertionError)):
        check_deployment(deployment)


@pytest.mark.parametrize(("graph", "longest"), [("g", 20), ("g" * 5, 18), ("g" * 20, 16)])
def test_a_spanning_group_may_have_any_name_that_the_operator_admits(tmp_path, graph, longest):
    check_deployment(deployment_of(tmp_path, name=graph, **spanning("w" * longest)))


def test_a_longer_name_is_refused(tmp_path):
    with pytest.raises(BatonError, match=r"graph\.yaml:\d+: .*at most 16 characters"):
        deployment_of(tmp_path, name="g" * 8, **spanning("w" * 17))


@pytest.mark.parametrize("character", ";&|<>()")
def test_text_that_the_operators_shell_would_run_is_refused(tmp_path, character):
    """The operator quotes only a word that has a space, a quote, a bracket or the like."""
    with pytest.raises(BatonError, match=rf"`\{character}` in --served-model-name"):
        deployment_of(tmp_path, **spanning(args={"served-model-name": f"a{character}b"}))
    validate(deployment_of(tmp_path, **spanning(args={"served-model-name": f"a{character} b"})))


@pytest.mark.parametrize("target", ["kubernetes", "dynamo"])
@pytest.mark.parametrize(
    ("workers", "message"),
    [
        (unsplit({"control-port": 9090}), "both be 9090"),
        (unsplit(env={"DYN_SYSTEM_PORT": "9091"}), "both be 9091"),
        (unsplit(env={"DYN_SYSTEM_PORT": "65536"}), "65536 is not a port"),
    ],
)
def test_ports_that_a_container_cannot_have_are_refused(tmp_path, target, workers, message):
    with pytest.raises(BatonError, match=rf"graph\.yaml:\d+: worker: .*{message}"):
        render(write_graph(tmp_path, workers=workers), target)
