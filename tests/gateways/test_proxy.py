"""What one gateway lets through, in both directions."""

import contextlib
import gzip
import http.client
import json
import socket
import zlib

import pytest

from tests.support.gateways import KEY, running_gateway
from tests.support.processes import wait_until
from tests.support.scripted_frontend import FIRST, LAST, ScriptedFrontend

LIMIT = 2**21
PINNED = b'{"nvext": {"decode_worker_id": 5, "dp_rank": 1, "prefill_dp_rank": 1}}'
STREAMED = {"text_input": "Hi", "max_tokens": 9, "stream": True}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with (
        ScriptedFrontend() as frontend,
        running_gateway(tmp_path_factory.mktemp("g"), [frontend.url], "--max-body-mb=2") as gateway,
    ):
        yield frontend, gateway


@pytest.fixture
def frontend(pair):
    frontend = pair[0]
    frontend.seen, frontend.models, frontend.breaks_off = [], ["model"], False
    frontend.release.clear()
    return frontend


@pytest.fixture
def gateway(pair, frontend):
    return pair[1]


def test_a_request_and_its_answer_pass_unchanged(gateway, frontend):
    target, body = "/v1/models//tmp%2Fm/ready?status=418&a=%20", b'{ "b":1.10, "a":"\\u00e9" }'
    reply = gateway.request("PUT", target, body, {"X-Request-Id": "7"})
    assert (reply.status, reply.body, reply.headers["X-From"]) == (418, b"answered", "frontend")
    (seen,) = frontend.seen
    assert (seen.method, seen.target, seen.body) == ("PUT", target, body)
    assert seen.headers["x-request-id"] == "7"


def test_keys_pins_and_the_request_id_stop_at_the_gateway(gateway, frontend):
    headers = {"X-Api-Key": KEY, "X-Dynamo-Request-Id": "1", "X-Odd": b"\xff"}
    ranks = ("DP", "Dynamo-DP", "Prefill-DP", "Dynamo-Prefill-DP", "Data-Parallel")
    headers |= {f"X-{name}-Rank": "1" for name in ranks}
    assert gateway.post("/v1/x", PINNED, headers).status == 200
    (seen,) = frontend.seen
    assert seen.headers.keys() == {
        "host",
        "accept",
        "accept-encoding",
        "content-length",
        "x-request-id",
    }
    assert json.loads(seen.body) == {"nvext": {}}


@pytest.mark.parametrize(
    ("path", "prompt"),
    [("/v1/messages/count_tokens", "system"), ("/v1/responses/input_tokens", "input")],
)
def test_a_count_past_a_limit_is_refused_and_not_guessed(gateway, frontend, path, prompt):
    frontend.models = ["model", "second"]
    long_salt = {"cache_salt": "s" * 5000}
    for body in (
        {"model": "model", prompt: "x" * (2**20 + 1)},
        *({"model": name} | long_salt for name in ("model", "unknown", None, 7)),
    ):
        reply = gateway.post(path, body)
        assert reply.status == 400 and b"limit" in reply.body
    assert path not in [seen.target for seen in frontend.seen]


def test_a_stream_is_not_buffered(gateway, frontend):
    with gateway.sent("GET", "/v1/held") as connection:
        response = connection.getresponse()
        assert response.read(len(FIRST)) == FIRST
        frontend.release.set()
        assert response.read() == LAST


def test_hundreds_of_streams_are_open_at_once_and_end_with_their_clients(gateway, frontend):
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(gateway.sent("GET", "/v1/held"))
        wait_until(lambda: frontend.holding == 300, lambda: f"300, not {frontend.holding}")
    wait_until(lambda: frontend.holding == 0, lambda: f"0, not {frontend.holding}")


def test_a_stream_that_breaks_off_does_not_look_whole(gateway, frontend):
    frontend.breaks_off = True
    with gateway.sent("GET", "/v1/held") as connection:
        response = connection.getresponse()
        frontend.release.set()
        with pytest.raises(http.client.IncompleteRead):
            response.read()


def test_a_triton_stream_is_not_buffered_and_a_late_fault_is_an_event(gateway, frontend):
    frontend.breaks_off = True
    with gateway.sent("POST", "/v2/models/ensemble/generate_stream", STREAMED) as connection:
        response = connection.getresponse()
        assert json.loads(response.readline()[6:])["text_output"] == "a"
        frontend.release.set()
        assert response.read() == b'\ndata: {"error":"the frontend broke off its answer"}\n\n'


@pytest.mark.parametrize(
    "given", [None, KEY, "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}", b"\xff"]
)
def test_every_route_but_health_needs_the_key(gateway, frontend, given):
    headers = {"Authorization": given}
    for path in ("/v1/models", "/v1/x", "/metrics", "/live/../v1/x", "/health/", "/"):
        reply = gateway.get(path, headers)
        assert (reply.status, reply.json()["error"]["code"]) == (401, 401)
        assert reply.headers["WWW-Authenticate"] == "Bearer"
    for path in ("/v2", "/v2/models/ensemble/ready", "/v2/models/ensemble/generate"):
        reply = gateway.post(path, STREAMED, headers)
        assert reply.status == 401 and "Bearer" in reply.json()["error"]
    for path in ("/live", "/health", "/v2/health/live", "/v2/health/ready"):
        assert gateway.get(path, headers).status == 200
    assert frontend.seen == []


def test_the_key_may_come_as_anthropics_client_sends_it(gateway, frontend):
    for given, status in ((KEY, 200), (f"{KEY}x", 401), ("", 401)):
        assert gateway.get("/v1/x", {"Authorization": None, "X-Api-Key": given}).status == status
    (seen,) = frontend.seen
    assert "x-api-key" not in seen.headers


def test_health_says_no_while_no_model_is_served(gateway, frontend):
    frontend.models = []
    paths = ("/live", "/v2/health/live", "/health", "/v2/health/ready", "/v2/models/ensemble/ready")
    assert [gateway.get(path).status for path in paths] == [200, 200, 503, 400, 503]


def test_tritons_names_follow_the_served_model(gateway, frontend):
    frontend.release.set()
    for model in ("model", "successor"):
        frontend.models = [model]
        assert gateway.post("/v2/models/ensemble/generate_stream", STREAMED).status == 200
        assert json.loads(frontend.seen[-1].body)["model"] == model


def test_among_several_models_only_their_own_names_work(gateway, frontend):
    frontend.models = ["one", "org/two"]
    assert gateway.get("/v2/models/org/two/ready").status == 200
    reply = gateway.get("/v2/models/ensemble/ready")
    assert reply.status == 404 and "use one, org/two" in reply.json()["error"]


@pytest.mark.parametrize(
    "target",
    [
        *("/metrics", "/busy_threshold", "/v1", "//v1/x", "/v1x/", "/%761/x", "/v1/../metrics"),
        *("/v1/%2e%2E/metrics", "/v1/..%2fmetrics", "/v1/%252e%252e/metrics", "/v1/..\\metrics"),
        *("/v1/a/../../metrics", "/v1/..;/metrics", "/v1/..?a", "/v1%2f../metrics"),
    ],
)
def test_no_path_outside_v1_reaches_the_frontend(gateway, frontend, target):
    assert gateway.get(target).status == 404
    assert frontend.seen == []


def test_a_target_that_names_a_host_still_goes_to_the_frontend(gateway, frontend):
    with ScriptedFrontend() as other:
        assert gateway.get(f"{other.url}/v1/x").status == 200
    assert ([seen.target for seen in frontend.seen], other.seen) == (["/v1/x"], [])


@pytest.mark.parametrize("path", ["/v1/x", "/v2/models/model/infer"])
def test_a_body_past_the_limit_is_a_413_however_it_comes(gateway, frontend, path):
    body = b"{" + b" " * (LIMIT - 1) + b"}"
    declared = {"Content-Length": str(10**12)}  # refused before any of it is sent
    assert gateway.post(path, b"", declared).status == 413
    assert gateway.post(path, body).status == 413
    assert gateway.post(path, iter([body[:LIMIT], body[LIMIT:]])).status == 413
    assert gateway.post(path, gzip.compress(body), {"Content-Encoding": "gzip"}).status == 413
    assert frontend.seen == []


def test_a_body_at_the_limit_passes(gateway, frontend):
    body = b"{" + b" " * (LIMIT - 2) + b"}"
    assert gateway.post("/v1/x", iter([body[:9], body[9:]])).status == 200
    assert frontend.seen[0].body == body


@pytest.mark.parametrize("coding, pack", [("gzip", gzip.compress), ("Deflate", zlib.compress)])
def test_compression_hides_no_pin(gateway, frontend, coding, pack):
    headers = {"Content-Encoding": coding}
    assert gateway.post("/v1/x", pack(PINNED)[:-3], headers).status == 400
    assert gateway.post("/v1/x", PINNED, headers).status == 400
    assert gateway.post("/v1/x", pack(PINNED)).status == 400
    assert gateway.post("/v1/x", PINNED, {"Content-Encoding": "br"}).status == 415
    assert gateway.post("/v1/x", pack(PINNED), headers).status == 200
    (seen,) = frontend.seen
    assert json.loads(seen.body) == {"nvext": {}} and "content-encoding" not in seen.headers


def test_malformed_http_is_a_400_and_logs_no_key(gateway):
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall(f"GET /v1/x HTTP/1.1\r\nAuthorization Bearer {KEY}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(4096)
    assert gateway.get("/live").status == 200
    assert KEY not in gateway.output
