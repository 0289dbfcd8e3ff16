"""/v1 through a gateway to Dynamo's frontend."""

import pytest

from baton.runtime.route_check import ROUTE_CHECK
from tests.support.gateways import GatewayClient
from tests.support.processes import wait_until

COUNTING = "1, 2, 3, 4, 5, 6, 7, 8,"  # the model never ends this by itself
NOBODY = 12345

_PINS = [
    *(
        ({f"{name}_id": NOBODY}, {})
        for name in ("backend_instance", "prefill_worker", "decode_worker")
    ),
    ({"routing_constraints": {"required_taints": ["none"]}}, {}),
    *(
        ({}, {f"x-{name}-instance-id": str(NOBODY)})
        for name in ("dynamo-worker", "dynamo-prefill", "worker", "prefill")
    ),
]


@pytest.mark.quick
def test_the_openai_client_gets_the_frontends_answer(gateway, split_graph):
    messages = [{"role": "user", "content": "Name a river."}]
    options = {"model": split_graph.model, "temperature": 0, "max_tokens": 5}
    with gateway.openai() as client:
        chunks = client.chat.completions.create(messages=messages, stream=True, **options)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert text == split_graph.chat("Name a river.", max_tokens=5).choices[0].message.content


@pytest.mark.parametrize("nvext, headers", _PINS, ids=lambda pin: "".join(pin))
def test_a_pin_that_the_frontend_obeys_has_no_effect(gateway, split_graph, nvext, headers):
    body = {"model": split_graph.model, "prompt": "Hi", "max_tokens": 1}
    # As a route check, the request that fails leaves no lease behind.
    body["nvext"] = nvext | {"extra_fields": ["worker_id"], "annotations": [ROUTE_CHECK]}
    direct = GatewayClient(split_graph.port).post("/v1/completions", body, headers)
    assert direct.status != 200
    used = gateway.post("/v1/completions", body, headers).json()["nvext"]["worker_id"]
    assert used["prefill_worker_id"] == split_graph.members()["prefill-0"].worker_id


def test_a_client_cannot_choose_its_requests_id(gateway, split_graph):
    chosen = "00000000-0000-4000-8000-000000000001"
    request = "/v1/completions", {"model": split_graph.model, "prompt": "Hi", "max_tokens": 1}
    headers = {"x-dynamo-request-id": chosen}
    assert chosen in GatewayClient(split_graph.port).post(*request, headers).json()["id"]
    assert chosen not in gateway.post(*request, headers).json()["id"]


@pytest.mark.parametrize("route", ["v1", "v1-stream", "generate", "generate_stream", "infer"])
def test_a_client_that_leaves_cancels_its_request(gateway, split_graph, route):
    stream, path = route.endswith("stream"), f"/v2/models/ensemble/{route}"
    body = {"text_input": COUNTING, "max_tokens": 4000, "stream": stream}
    if route.startswith("v1"):
        path = "/v1/completions"
        body |= {"prompt": body.pop("text_input"), "model": split_graph.model, "ignore_eos": True}
    elif route == "infer":
        prompts = {"name": "prompts", "datatype": "BYTES", "shape": [2], "data": [COUNTING] * 2}
        length = {"name": "max_length", "datatype": "INT64", "shape": [1], "data": [4000]}
        body = {"inputs": [prompts, length]}

    def generated():
        return split_graph.metrics("decode-0").value("baton_generated_tokens_total")

    before = generated()
    with gateway.sent("POST", path, body):
        wait_until(lambda: generated() > before + 3, "tokens")
        assert split_graph.metrics("decode-0").busy()
    split_graph.wait_until_idle(seconds=5)
    assert generated() < before + 200
