"""Plans for several nodes, several frontends, a gateway, a balancer and an encoder."""

import sys

import pytest

from baton.errors import BatonError
from baton.graph.plan.compatibility import check_compatible
from baton.graph.plan.launch_plan import rescale
from baton.settings import engine_choice
from tests.support.plans import DECODE, by_name, graph_of, plan_of

CLUSTER = """
    env: {A: graph, B: graph, C: graph}
    nodes:
      head: {address: 10.0.0.1, gpus: 0}
      a: {address: 10.0.0.2, gpus: 2, env: {B: node, C: node}}
      b: {address: 10.0.0.3}
    workers:
      p: {role: prefill, replicas: 3, env: {C: group}}
      d: {role: decode}
"""
SPANNING = """
    nodes: {a: {address: 10.0.0.2, gpus: 2}, b: {address: 10.0.0.3, gpus: 2}}
    workers:
      d: {role: decode, nodes: [a, b], nodes-per-worker: 2, gpus: 4, env: {NCCL_DEBUG: INFO}}
"""


@pytest.fixture
def with_trtllm(monkeypatch):
    found = engine_choice.Installation(version="1", gpus=1)
    monkeypatch.setattr(engine_choice, "probe", lambda _: found)


def devices(plan):
    workers = (launch for launch in plan.local_launches if launch.worker)
    return {each.name: each.env.get("CUDA_VISIBLE_DEVICES") for each in workers}


def test_every_node_agrees_where_each_process_runs():
    expected = {"frontend": "head", "p-0": "a", "p-1": "b", "p-2": "a", "d-0": "b"}
    for node, gpus in (None, None), ("head", ""), ("a", "567"), ("b", "0"):
        plan = plan_of(CLUSTER, gpus=gpus, node=node)
        assert {launch.name: launch.node for launch in plan.launches} == expected
        own = [name for name in expected if node in (None, expected[name])]
        assert ([launch.name for launch in plan.local_launches], len(plan.workers)) == (own, 4)


def test_a_node_shares_out_its_own_hardware():
    plan = plan_of(CLUSTER, gpus="567", node="a")
    assert devices(plan) == {"p-0": "5", "p-2": "6"}
    expected = {"A": "graph", "B": "node", "C": "group", "OMP_NUM_THREADS": "4"}
    assert expected.items() <= plan.local_launches[0].env.items()
    assert by_name(plan)["p-1"].env == {"A": "graph", "B": "graph", "C": "group"}
    with pytest.raises(BatonError, match=":4: gpus: a is to have 2, but 1 are visible"):
        plan_of(CLUSTER, gpus="0", node="a")
    with pytest.raises(BatonError, match="no node 'haed'; did you mean 'head'"):
        plan_of(CLUSTER, node="haed")


def test_nodes_at_one_address_share_its_gpus_and_cores():
    text = """
        nodes: {a: {address: '::1'}, b: {address: '::1'}}
        workers: {d: {role: decode, nodes: [a, b]}}
    """
    first, second = (plan_of(text, gpus="01", node=node) for node in "ab")
    assert devices(first) | devices(second) == {"d-0": "0", "d-1": "1"}
    assert second.local_launches[0].env["OMP_NUM_THREADS"] == "4"


def test_another_nodes_engine_and_files_are_not_looked_for(monkeypatch):
    monkeypatch.setattr(engine_choice, "probe", lambda _: pytest.fail("probed"))
    text = """
        nodes: {a: {}, b: {}}
        x-args: &args
          {engine: trtllm, extra-engine-args: /far/e.yaml, custom-jinja-template: /far/t}
        workers:
          d: {role: decode, node: b, gpus: 8, args: *args}
          p: {role: prefill, node: b, args: *args}
    """
    plan = plan_of(text, node="a")
    check_compatible(plan)  # it would fail to download the model `m`
    launch = by_name(plan)["d-0"]
    assert (launch.gpus, launch.worker.engine) == (8, "trtllm")
    assert "--extra-engine-args=/far/e.yaml" in launch.argv


def test_stated_gpus_are_not_shared_and_set_the_parallel_size(with_trtllm):
    text = """
        workers:
          p: {role: prefill, replicas: 2}
          d: {role: decode, gpus: 2}
          c: {role: decode, gpus: 0}
    """
    plan = plan_of(text, gpus="012")
    assert devices(plan) == {"p-0": "2", "p-1": "2", "d-0": "0,1", "c-0": None}
    assert "--tensor-parallel-size=2" in by_name(plan)["d-0"].argv
    assert "--device=cpu" in by_name(plan)["c-0"].argv


def test_a_worker_that_spans_nodes_starts_under_mpi_on_its_first(with_trtllm):
    (_, launch) = plan_of(SPANNING, gpus="01", node="a").local_launches
    rank = f"{sys.executable} -P -m baton.graph.plan.mpi_rank"
    assert " ".join(launch.wrapper) == (
        "mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2 --host 10.0.0.2:2 "
        f"-x BATON_RANK_SETUP_0 {rank} BATON_RANK_SETUP_0 trtllm-llmapi-launch"
    )
    assert " ".join(launch.wrapper_end) == (
        ": -n 2 --host 10.0.0.3:2 "
        f"-x BATON_RANK_SETUP_1 {rank} BATON_RANK_SETUP_1 trtllm-llmapi-launch true"
    )
    assert {"--tensor-parallel-size=4", "--gpus-per-node=2"} <= set(launch.argv)
    assert plan_of(SPANNING, gpus="01", node="b").local_launches == ()
    with pytest.raises(BatonError, match="on the node b: p-0 needs 1 GPU, but other workers hold"):
        plan_of(SPANNING + "      p: {role: prefill, node: b}", gpus=None)


def test_discovery_defaults_to_etcd_beside_the_first_frontend():
    assert graph_of(DECODE).discovery.etcd is None
    nodes = "nodes: {a: {}, b: {address: 'fd00::2'}}\nfrontend: {node: b}\n"
    discovery = graph_of(DECODE + nodes).discovery
    assert (discovery.etcd.urls, discovery.etcd.peer_port) == (("http://[fd00::2]:2379",), 2380)
    assert (discovery.etcd.node, discovery.events_port, discovery.nats) == ("b", 2381, None)
    plan = plan_of(DECODE + nodes + "discovery: {etcd: 'e:1', nats: {node: a}}", gpus=None)
    etcd, nats = plan.graph.discovery.etcd, plan.graph.discovery.nats
    assert (etcd.urls, etcd.started, nats.urls) == (("http://e:1",), False, ("nats://a:4222",))
    assert (plan.frontend.event_plane, plan.workers[0].settings.event_plane) == ("nats", "nats")


def test_each_node_with_frontends_has_a_gateway_in_front_of_its_own():
    text = "nodes: {a: {}, b: {}}\nfrontend: {nodes: [a, b], replicas: 3}\ngateway: {api-key: k}"
    plan = plan_of(DECODE + text, node="b", port=9000)
    ports = {name: each.port for name, each in plan.frontends.items()}
    assert ports == {"frontend-0": 9000, "frontend-1": 9000, "frontend-2": 9001}
    assert all(each.router_replica_sync for each in plan.frontends.values())
    urls = ("--frontend-url=http://127.0.0.1:9000", "--frontend-url=http://127.0.0.1:9001")
    assert [by_name(plan)[f"gateway-{n}"].argv for n in (0, 1)] == [urls, urls[:1]]
    assert [launch.name for launch in plan.local_launches] == ["frontend-1", "gateway-1"]


def test_a_key_from_the_environment_also_keeps_the_frontend_on_loopback():
    text = DECODE + "gateway:\nfrontend: {host: 0.0.0.0}"
    assert by_name(plan_of(text))["gateway"].argv == ("--frontend-url=http://127.0.0.1:8000",)
    with pytest.raises(BatonError, match=":3: the frontend would listen on"):
        plan_of(text, {"BATON_API_KEY": "k"})


def test_the_balancer_runs_once_beside_the_first_frontend():
    launch = by_name(plan_of(CLUSTER + "    balance: {ttft: 2s, itl: 50}", gpus=None))["balancer"]
    assert (launch.module, launch.node) == ("baton.balance", "head")
    assert launch.argv == ("--ttft=2s", "--itl=50")


def test_a_parser_that_one_group_names_holds_for_its_whole_model():
    text = """
        workers:
          p: {role: prefill, args: {dyn-tool-call-parser: hermes, dyn-reasoning-parser: qwen3}}
          d: {role: decode, args: {dyn-reasoning-parser: none}}
          other: {role: aggregated, args: {served-model-name: text}}
    """
    settings = [worker.settings for worker in plan_of(text, dry_run=True).workers]
    parsers = [(each.dyn_tool_call_parser, each.dyn_reasoning_parser) for each in settings]
    assert parsers == [("hermes", "qwen3"), ("hermes", "none"), (None, None)]


def test_an_encoder_is_wired_to_the_workers_of_its_model():
    text = """
        workers:
          d: {role: decode, args: {served-model-name: m, kv-block-size: 16}}
          e: {role: encode, args: {namespace: n, mm-processor-kwargs: {size: 1}}}
          own: {role: prefill, args: {encode-endpoint: "dyn://x.y.z", kv-block-size: 16}}
          other: {role: aggregated, args: {served-model-name: text}}
    """
    plan = plan_of(text, dry_run=True)
    check_compatible(plan)
    decode, _, own, other = (worker.settings for worker in plan.workers)
    assert (decode.modality, decode.mm_processor_kwargs) == ("multimodal", {"size": 1})
    assert decode.encode_endpoint.endswith("n.encode.generate")
    assert own.encode_endpoint.endswith("x.y.z")
    assert (other.modality, other.encode_endpoint) == ("text", None)


def test_the_frontend_of_an_image_model_takes_larger_requests_unless_told_otherwise():
    text = "workers: {d: {role: decode, args: {modality: multimodal}}}\n"
    text += "frontend: {env: {DYN_MM_MAX_DATA_URL_MB: 2}}"
    env = by_name(plan_of(text, {"DYN_TCP_MAX_MESSAGE_SIZE": "1"}))["frontend"].env
    assert int(env.pop("DYN_HTTP_BODY_LIMIT_MB")) > 50
    assert env == {"DYN_MM_MAX_DATA_URL_MB": "2"}


def test_scaling_leaves_running_workers_as_they_are():
    plan = plan_of("workers: {p: {role: prefill}, d: {role: decode}}", gpus="012")
    larger = rescale(plan, "p", 2)
    assert larger.local_launches[:3] == plan.local_launches
    assert devices(larger) == {"p-0": "0", "d-0": "1", "p-1": "2"}
    with pytest.raises(BatonError, match="d-1 needs 1 GPU, but other workers hold 3 of the 3"):
        rescale(larger, "d", 2)
    assert devices(rescale(rescale(larger, "p", 0), "d", 3)) == {"d-0": "1", "d-1": "0", "d-2": "2"}
    with pytest.raises(BatonError, match="no group 'pp'; did you mean 'p'"):
        rescale(plan, "pp", 1)


def test_scaling_fills_the_memory_that_stated_shares_leave():
    plan = plan_of("workers: {d: {role: decode, args: {gpu-memory-share: 0.4}}}", gpus="0")
    assert devices(rescale(plan, "d", 2)) == {"d-0": "0", "d-1": "0"}
    with pytest.raises(BatonError, match="over 1 in all"):
        rescale(plan, "d", 3)


def test_every_node_agrees_on_an_added_worker():
    plans = [plan_of(CLUSTER, node=node, gpus="0123") for node in ("head", "b")]
    assert [by_name(rescale(plan, "p", 4))["p-3"].node for plan in plans] == ["b", "b"]
    assert devices(rescale(plans[1], "p", 4)) == {"p-1": "0", "d-0": "1", "p-3": "2"}
