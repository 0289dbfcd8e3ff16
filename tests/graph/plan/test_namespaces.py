from pathlib import Path

import pytest

from baton.errors import BatonError
from baton.frontend.settings import FrontendSettings
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.launch_plan import make_plan, rescale
from baton.graph.plan.namespaces import new_suffix, serves_suffixes
from baton.graph.spec.loader import parse_graph
from tests.support.plans import DECODE, by_name, plan_of

TWO = """
workers:
  p: {role: prefill}
  d: {role: decode}
  p2: {role: prefill, model: org/Big}
  d2: {role: decode, model: org/Big}
"""
BIG = new_suffix("org/Big")


def endpoints(plan):
    return {launch.name: launch.worker.endpoint for launch in plan.launches if launch.worker}


def test_each_model_after_the_first_has_a_namespace_of_its_own():
    plan = plan_of(TWO)
    # Nodes of one graph may run different releases, so the suffix of a name never changes.
    assert plan.suffixes == {"m": "", "org/Big": "big-5aacbe"}
    assert endpoints(plan) == {
        "p-0": "dynamo.prefill.generate",
        "d-0": "dynamo.backend.generate",
        "p2-0": f"dynamo-{BIG}.prefill.generate",
        "d2-0": f"dynamo-{BIG}.backend.generate",
    }
    launches = by_name(plan)
    assert "DYN_NAMESPACE_WORKER_SUFFIX" not in launches["d-0"].env
    assert launches["d2-0"].env["DYN_NAMESPACE_WORKER_SUFFIX"] == BIG


def test_the_model_flag_replaces_only_the_default():
    assert [worker.settings.model for worker in plan_of(TWO, model="x").workers] == [
        *("x", "x"),
        *("org/Big", "org/Big"),
    ]


def test_a_graph_needs_no_model_if_every_group_names_one(tmp_path):
    (tmp_path / "beside").mkdir()
    text = "workers:\n  a: {role: decode, model: beside}\n  b: {role: decode, model: hub}\n"
    plan = make_plan(parse_graph(text, tmp_path / "g.yaml", {}), Hardware(2, ()), {})
    assert [(worker.served_model_name, worker.settings.model) for worker in plan.workers] == [
        ("beside", str(tmp_path / "beside")),
        ("hub", "hub"),
    ]
    with pytest.raises(BatonError, match=r"g\.yaml:4: c names no model"):
        make_plan(parse_graph(text + "  c: {role: decode}", Path("g.yaml"), {}), None, {})


def test_any_names_give_different_suffixes_that_dynamo_takes():
    names = ["a/x", "b/x", "X", "模型", "/", "$(x) 'y'", "x" * 500, "x" * 501]
    suffixes = {new_suffix(name) for name in names}
    assert len(suffixes) == len(names)
    for suffix in suffixes:
        assert len(suffix) <= 23
        plan = plan_of(DECODE, suffixes={"m": suffix})
        assert endpoints(plan) == {"d-0": f"dynamo-{suffix}.backend.generate"}


def test_given_suffixes_win_and_others_avoid_them():
    assert plan_of(TWO, suffixes={"org/Big": ""}).suffixes == {"m": new_suffix("m"), "org/Big": ""}
    plan = plan_of(TWO, suffixes={"m": "v2", "leaving": BIG})
    assert plan.suffixes == {"m": "v2", "org/Big": f"{BIG}-2"}
    scaled = rescale(plan, "d", 2)
    assert scaled.suffixes == plan.suffixes
    assert endpoints(scaled)["d-1"] == "dynamo-v2.backend.generate"


@pytest.mark.parametrize(
    ("keys", "endpoint"),
    [
        ("args: {namespace: n}", "n.backend.generate"),
        ("args: {endpoint: 'dyn://a.b.c'}", "a.b.c"),
        ("env: {DYN_NAMESPACE: n}", "n.backend.generate"),
        ("env: {DYN_NAMESPACE_WORKER_SUFFIX: own}", "dynamo-own.backend.generate"),
    ],
)
def test_a_group_keeps_the_place_that_it_chooses(keys, endpoint):
    text = f"workers: {{a: {{role: decode}}, b: {{role: decode, model: b, {keys}}}}}"
    assert endpoints(plan_of(text))["b-0"] == endpoint


def test_prefill_stays_with_a_decode_group_that_names_its_endpoint():
    text = """
        workers:
          a: {role: aggregated}
          p: {role: prefill, model: b}
          d: {role: decode, model: b, args: {endpoint: "dyn://dynamo.b.generate"}}
    """
    assert endpoints(plan_of(text))["p-0"] == "dynamo.prefill.generate"


def test_a_namespace_and_suffix_of_the_whole_graph_come_first():
    plan = plan_of(TWO + "env: {DYN_NAMESPACE: team}", {"DYN_NAMESPACE_WORKER_SUFFIX": "v2"})
    assert endpoints(plan)["d-0"] == "team-v2.backend.generate"
    assert endpoints(plan)["d2-0"] == f"team-v2-{BIG}.backend.generate"


@pytest.mark.parametrize(
    ("top", "environ", "with_one_model", "with_two"),
    [
        ("", {"DYN_NAMESPACE": "dynamo"}, None, None),
        ("", {}, "team", "team"),
        ("discovery: {etcd: {port: 3000}}", {}, "team", "team"),
        ("discovery: {etcd: 'http://127.0.0.1:3000'}", {}, None, "team"),
        ("", {"ETCD_ENDPOINTS": "http://127.0.0.1:3000"}, None, "team"),
        ("", {"DYN_DISCOVERY_BACKEND": "kubernetes"}, None, "team"),
        ("", {"DYN_FILE_KV": "/shared"}, None, "team"),
        ("frontend: {namespace-prefix: te}", {}, "te", "te"),
    ],
)
def test_the_frontends_prefix(top, environ, with_one_model, with_two):
    environ = {"DYN_NAMESPACE": "team"} | environ
    assert plan_of(DECODE + top, environ).frontend.namespace_prefix == with_one_model
    frontend = plan_of(TWO + top, environ).frontend
    assert frontend.namespace_prefix == with_two
    assert serves_suffixes(frontend)


def test_names_that_their_groups_keep_apart_take_in_no_other_graph_of_a_shared_etcd():
    text = """
        discovery: {etcd: 'http://127.0.0.1:3000'}
        workers:
          a: {role: aggregated}
          b: {role: aggregated, args: {served-model-name: b, endpoint: 'dyn://team.b.generate'}}
    """
    assert plan_of(text, {"DYN_NAMESPACE": "team"}).frontend.namespace_prefix is None


@pytest.mark.parametrize(("namespace", "prefix"), [("team", None), ("dynamo", "x"), ("a", "a-b")])
def test_a_frontend_that_would_miss_a_suffix(namespace, prefix):
    assert not serves_suffixes(FrontendSettings(namespace=namespace, namespace_prefix=prefix))
