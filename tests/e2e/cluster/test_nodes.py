"""One graph in three network namespaces, each node started by hand. The last test stops it."""

import contextlib
import json
import re
import signal

import psutil
import pytest
import yaml

from baton.runtime.etcd import Etcd
from baton.runtime.route_check import ROUTE_CHECK
from tests.support.clusters import Cluster
from tests.support.graphs import ENDLESS, LETTERS, READY, Metrics, http_get
from tests.support.networks import ADDRESSES, NODES
from tests.support.processes import run_module, wait_until, wait_until_gone
from tests.support.programs import program
from tests.support.replies import ask
from tests.support.routing import Router, new_tokens
from tests.support.slow_tokens import SLOW
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def cluster(network, tmp_path_factory, tiny_model):
    program("etcd", "etcd-server")
    cluster = Cluster(network, tmp_path_factory.mktemp("nodes"), tiny_model, SLOW)
    sets = ("--set", "frontend.replicas=2")
    with contextlib.ExitStack() as stack:
        cluster.nodes = {}

        def start(name):
            cluster.nodes[name] = stack.enter_context(cluster.up(name, "--node", name, *sets))
            return cluster.nodes[name]

        cluster.start = start
        for name in reversed(NODES):  # etcd comes last
            start(name).wait_for_output("Starting the node")
        for node in cluster.nodes.values():
            node.wait_for_output(READY)
        yield cluster
        for node in cluster.nodes.values():
            print(node.output)


def test_the_answer_is_that_of_one_machine_and_its_cache_crosses_the_link(cluster, tiny_graph):
    cluster.check_handoff(tiny_graph)


def test_a_cut_link_costs_a_recompute_and_no_answer(cluster, tiny_graph):
    cluster.check_recompute(tiny_graph)
    assert "did not answer within 1 s" in cluster.nodes["decode"].output
    with cluster.network.on("head"):
        cluster.wait_until_idle(30)
    cluster.check_handoff(tiny_graph)


def test_each_node_listens_on_its_own_address_and_http_on_loopback(cluster):
    for name in NODES:
        assert cluster.network.listeners(name) - {"127.0.0.1"} == {ADDRESSES[name]}
    with cluster.network.on("decode"), pytest.raises(OSError, match="refused"):
        http_get(f"http://{ADDRESSES['head']}:8000/health")


def test_any_node_sees_and_controls_the_whole_graph(cluster):
    rows = cluster.rows("prefill")
    assert {name: (row["node"], row["state"]) for name, row in rows.items()} == {
        "etcd": ("head", "ready"),
        "frontend-0": ("head", "ready"),
        "frontend-1": ("head", "ready"),
        "prefill-0": ("prefill", "ready"),
        "decode-0": ("decode", "ready"),
    }
    top = cluster.command("decode", "top", "--interval", 0.1).stdout
    assert all(text in top for text in ("requests/s", "prefill-0", "decode-0")), top
    assert "does not answer" not in top
    logs = cluster.command("prefill", "logs").stdout
    names = {line.split()[2] for line in logs.splitlines()}
    assert names >= {"baton", "baton@head", "frontend-1", "prefill-0", "decode-0"}, logs
    assert re.search(r"decode-0 +\| \w+ Handoffs use ", logs)
    locked_out = cluster.command("prefill", "logs", env={"BATON_CONTROL_TOKEN": "x" * 16})
    assert "control token" in locked_out.stderr and "Handoffs use" not in locked_out.stdout
    cleared = cluster.command("decode", "clear-cache").stdout
    assert [line.split(":")[0] for line in cleared.splitlines()] == ["decode-0", "prefill-0"]

    targets = json.loads((cluster.folder / "decode" / "prometheus-targets.json").read_text())
    (target,) = [each for each in targets if each["labels"]["worker"] == "frontend-0"]
    with cluster.network.on("decode"):
        url = f"http://{target['targets'][0]}{target['labels']['__metrics_path__']}"
        assert Metrics(url).value("dynamo_frontend_requests_total") > 0


def test_a_wrong_token_and_a_second_copy_of_a_node_are_refused(cluster):
    result = cluster.command("head", "scale", "decode", 2, env={"BATON_CONTROL_TOKEN": "x" * 16})
    assert (result.returncode, "control token" in result.stderr) == (1, True)
    flags = ("--node", "decode", "--state-dir", cluster.folder / "again")
    with cluster.network.on("decode"):
        assert "runs already" in run_module("baton", "up", cluster.path, *flags).stderr
    with cluster.network.on("hub"):
        assert "no network device with" in run_module("baton", "up", cluster.path, *flags).stderr


def test_a_node_that_is_cut_off_shows_as_unreachable(cluster):
    with cluster.network.cut("prefill", "decode"):
        states = {name: row["state"] for name, row in cluster.rows("prefill").items()}
    assert (states["decode-0"], states["frontend-0"]) == ("unreachable", "ready")


def test_each_frontend_routes_by_the_requests_of_both(cluster):
    assert cluster.command("prefill", "scale", "decode", 2).stdout == "decode: added decode-1\n"
    with cluster.network.on("head"):
        other = Router(cluster, "http://127.0.0.1:8001")

        def choices():
            return {other.route(new_tokens(40), annotations=[ROUTE_CHECK])[1] for _ in range(20)}

        for busy, idle in (("decode-0", "decode-1"), ("decode-1", "decode-0")):
            pin = {"nvext": {"decode_worker_id": cluster.members()[busy].worker_id}}
            options = ENDLESS | {"extra_body": ENDLESS["extra_body"] | pin}
            with cluster.complete(new_tokens(300), **options) as stream:
                next(stream)
                wait_until(lambda idle=idle: choices() == {idle}, f"{busy} to be avoided", 5)


def keys_of(worker):
    etcd = Etcd({"ETCD_ENDPOINTS": f"{ADDRESSES['head']}:2379"})
    return [key for key in etcd.read("v1/") if f"{worker.worker_id:x}" in key]


def test_a_killed_worker_leaves_etcd_before_its_restart(cluster):
    with cluster.network.on("head"):
        worker = cluster.members()["decode-1"]
        assert keys_of(worker)
        psutil.Process(worker.pid).kill()
        cluster.nodes["decode"].wait_for_output("Restarting in 0.5 s: decode-1 was killed")
        assert keys_of(worker) == []
    assert cluster.command("head", "scale", "decode", 1).stdout == "decode: removed decode-1\n"


def test_decode_serves_alone_when_the_prefill_node_is_killed(cluster):
    with cluster.network.on("head"):
        worker = cluster.members()["prefill-0"]
        cluster.nodes["prefill"].stop(signal.SIGKILL)
        cluster.nodes["head"].wait_for_output("prefill-0 is gone, with the node prefill")
        wait_until(lambda: not keys_of(worker), "its eviction, well before its lease ends", 3)
        wait_until(lambda: cluster.splits_again() is False, "an unsplit answer")


def test_killed_nodes_rejoin_even_if_etcd_was_on_one(cluster):
    for name in ("head", "prefill"):
        cluster.nodes[name].kill()
    for node in [cluster.start(name) for name in ("prefill", "head")]:
        node.wait_for_output(READY)
    assert "etcd has begun afresh" in cluster.nodes["decode"].output
    with cluster.network.on("head"):
        assert cluster.is_split()


def test_new_weights_reach_every_node_and_one_that_comes_back(cluster, tmp_path):
    content = yaml.safe_load(cluster.path.read_text())
    for group in content["workers"].values():
        group["args"]["served-model-name"] = cluster.model
    content["model"] = save_tiny_model(tmp_path, seed=1)
    cluster.path.write_text(yaml.safe_dump(content, sort_keys=False))
    case = {"prompt": [5, 6, 7], "max_tokens": 8, **LETTERS}
    with cluster.network.on("head"):
        old = ask(cluster, **case)
    result = cluster.command("prefill", "apply", cluster.path)
    assert result.returncode == 0, result.stderr
    cluster.nodes["prefill"].stop()
    assert "prefill, which is not running" in cluster.command("head", "apply", cluster.path).stderr
    cluster.start("prefill").wait_for_output(READY)
    assert {"prefill-0.1", "decode-0.1"} < cluster.rows("head").keys()
    assert "already matches" in cluster.command("head", "apply", cluster.path).stdout
    with cluster.network.on("head"):
        assert cluster.is_split()
        assert ask(cluster, **case) != old


def test_down_from_a_worker_node_finishes_open_streams_and_stops_every_node(cluster):
    family = [process for node in cluster.nodes.values() for process in node.family()]
    with cluster.network.on("head"):
        options = ENDLESS | {"max_tokens": 150, "stream_options": {"include_usage": True}}
        stream = cluster.complete("hi", **options)
        next(stream)
    assert cluster.command("prefill", "down").returncode == 0
    assert [node.wait(5) for node in cluster.nodes.values()] == [0, 0, 0]
    assert list(stream)[-1].usage.completion_tokens == 150
    wait_until_gone(family)
    assert not any("Traceback" in node.output for node in cluster.nodes.values())
