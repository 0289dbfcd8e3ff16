"""What a running split graph does for its clients and its operator."""

import http.client
import json
import shlex
import subprocess
import urllib.error

import openai
import psutil
import pytest

from tests.support.forward_passes import check_one_split_request
from tests.support.gateways import GatewayClient
from tests.support.graphs import ENDLESS, http_get
from tests.support.processes import run_module, wait_until
from tests.support.programs import program

pytestmark = pytest.mark.quick

WORKERS = ("prefill-0", "decode-0")


def test_the_model_is_listed(tiny_graph):
    assert [model.id for model in tiny_graph.client.models.list()] == [tiny_graph.model]


def test_the_printed_curl_command_is_a_good_request(tiny_graph):
    tiny_graph.wait_for_output("curl")
    command = next(line for line in tiny_graph.output.splitlines() if "curl" in line)
    _, url, *_, body = shlex.split(command)
    assert url == f"{tiny_graph.url}/v1/chat/completions"
    assert tiny_graph.client.chat.completions.create(**json.loads(body)).usage.completion_tokens


def test_ps_names_the_workers_that_the_router_uses(tiny_graph):
    rows = json.loads(
        run_module("baton", "ps", "--json", "--state-dir", tiny_graph.state_dir).stdout
    )
    assert [(row["name"], row["role"], row["state"]) for row in rows] == [
        ("frontend", "frontend", "ready"),
        ("prefill-0", "prefill", "ready"),
        ("decode-0", "decode", "ready"),
    ]
    assert {row["pid"] for row in rows} < {process.pid for process in tiny_graph.family()}
    assert all("dynamo_" in http_get(row["metrics_url"]) for row in rows)
    used = tiny_graph.routing("hello")["worker_id"]
    assert [used["prefill_worker_id"], used["decode_worker_id"]] == [
        r["worker_id"] for r in rows[1:]
    ]


def test_ps_lists_the_open_gateway_on_request(tiny_graph):
    result = run_module("baton", "ps", "--json", "--all", "--state-dir", tiny_graph.state_dir)
    (row,) = [row for row in json.loads(result.stdout) if row["role"] == "open-gateway"]
    ports = {each.laddr.port for each in psutil.Process(row["pid"]).net_connections()}
    assert (row["name"], row["state"]) == ("frontend-gateway", "ready") and tiny_graph.port in ports


def test_the_printed_port_takes_a_body_as_large_as_the_frontend_does(tiny_graph):
    request = json.dumps({"model": tiny_graph.model, "prompt": "hi", "max_tokens": 1}).encode()
    door, as_json = GatewayClient(tiny_graph.port), {"Content-Type": "application/json"}
    assert door.post("/v1/completions", request.ljust(45 * 2**20), as_json).status == 200
    too_large = as_json | {"Content-Length": str(45 * 2**20 + 1)}
    assert door.post("/v1/completions", b"", too_large).status == 413


def test_the_printed_port_speaks_http2_as_the_frontend_does(tiny_graph):
    body = {"model": tiny_graph.model, "prompt": "hi", "max_tokens": 3, "ignore_eos": True}
    flags = ("--http2-prior-knowledge", "--noproxy", "*", "-H", "Content-Type: application/json")
    command = [program("curl", "curl"), *flags, "-d", json.dumps(body), "-w", "\n%{http_version}"]
    output = subprocess.check_output([*command, f"{tiny_graph.url}/v1/completions"], timeout=30)
    answer, version = output.splitlines()
    assert (version, json.loads(answer)["usage"]["completion_tokens"]) == (b"2", 3)


def test_every_listener_is_on_loopback(tiny_graph):
    tiny_graph.complete("so that every connection has been made", max_tokens=2)
    addresses = {
        connection.laddr
        for process in tiny_graph.family()
        for connection in process.net_connections()
        if connection.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)
    }
    assert ("127.0.0.1", tiny_graph.port) in addresses
    assert {address.ip for address in addresses} <= {"127.0.0.1", "::1"}


def test_only_engines_load_torch(tiny_graph):
    def has_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    engines = [tiny_graph.process_of(name).children()[0] for name in WORKERS]
    assert set(filter(has_torch, tiny_graph.family())) == set(engines)


def test_the_router_and_the_usage_see_a_cached_prefix(tiny_graph):
    prompt = list(range(10, 110))
    usages = [tiny_graph.complete(prompt, max_tokens=2).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 96]
    wait_until(lambda: tiny_graph.routing(prompt)["timing"]["kv_hit_rate"] > 0.7, "a router hit")


@pytest.mark.parametrize("choices", [1, 3])
def test_an_answer_that_ends_with_its_first_token(tiny_graph, choices):
    only_eos = {"allowed_token_ids": [2]}
    answer = tiny_graph.complete("hi", n=choices, temperature=1, max_tokens=9, extra_body=only_eos)
    assert [(c.text, c.finish_reason) for c in answer.choices] == [("", "stop")] * choices
    tiny_graph.wait_until_idle()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra_body": {"prompt_logprobs": 21}}, "prompt_logprobs"),
        ({"extra_body": {"min_tokens": 5000}, "max_tokens": None, "stream": True}, "min_tokens"),
        ({"max_tokens": 5000}, "2048"),
    ],
)
def test_a_refusal_is_a_400_that_holds_no_blocks(tiny_graph, options, message):
    with pytest.raises(openai.BadRequestError) as refusal:
        tiny_graph.complete("hi", **{"max_tokens": 4} | options)
    assert message in refusal.value.response.text
    tiny_graph.wait_until_idle()
    assert "Traceback" not in tiny_graph.output


def test_dynamos_planner_can_read_each_step(tiny_graph):
    check_one_split_request(tiny_graph, list(range(150, 200)))


def test_the_admin_route_is_off(tiny_graph):
    with pytest.raises(urllib.error.HTTPError, match="404"):
        http_get(f"{tiny_graph.url}/busy_threshold")


def test_a_client_that_leaves_in_mid_answer_frees_its_blocks(split_graph):
    def generated():
        return split_graph.metrics("decode-0").value("baton_generated_tokens_total")

    before = generated()
    with split_graph.complete("Once upon a time", **ENDLESS) as stream:
        next(stream)
        assert split_graph.metrics("decode-0").busy()["active"]
    split_graph.wait_until_idle()
    assert generated() - before < ENDLESS["max_tokens"]


def test_a_client_that_leaves_during_prefill_frees_blocks_on_both_sides(split_graph):
    def handoffs():
        return split_graph.metrics("decode-0").value("baton_kv_transfers_total")

    before = handoffs()
    body = {"model": split_graph.model, "prompt": list(range(5000, 5800)), "max_tokens": 2000}
    connection = http.client.HTTPConnection("127.0.0.1", split_graph.port)
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps(body | {"ignore_eos": True}), headers)
    wait_until(lambda: "active" in split_graph.metrics("prefill-0").busy(), "the prefill to begin")
    connection.close()
    wait_until(lambda: handoffs() > before, "decode to get the ticket")
    split_graph.wait_until_idle()
