"""A gateway's flags, its frontends, and how it starts and stops."""

import asyncio
import http.client
import json
import signal
import socket
import ssl
import subprocess

import pytest

from baton.errors import BatonError
from baton.gateways.frontend_client import FrontendClient
from baton.gateways.settings import GatewaySettings
from baton.runtime.members import live_members
from baton.runtime.state import StateDir
from baton.settings.schema.flags import parse
from tests.support.gateways import running_gateway
from tests.support.processes import run_module, wait_until
from tests.support.programs import program
from tests.support.scripted_frontend import FIRST, LAST, ScriptedFrontend

pytestmark = pytest.mark.slow


@pytest.fixture
def frontend():
    with ScriptedFrontend() as frontend:
        yield frontend


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--tls-cert-path=cert.pem", "needs both"),
        ("--frontend-url=127.0.0.1:8000", "such as http://"),
        ("--frontend-url=http://127.0.0.1:8000/v1", "such as http://"),
        ("--frontend-url=http://127.0.0.1:99999", "out of range"),
        ("--api-key=two words", "no spaces$"),
        ("--max-body-mb=0", "above 0"),
    ],
)
def test_a_bad_flag_is_named(flag, message):
    with pytest.raises(BatonError, match=message):
        parse(GatewaySettings, [flag], {})


@pytest.mark.parametrize(
    "host, key, warns",
    [("0.0.0.0", "", True), ("::", "", True), ("0.0.0.0", "k", False), ("localhost", "", False)],
)
def test_only_an_open_gateway_beyond_loopback_is_warned_of(host, key, warns):
    settings = parse(GatewaySettings, [f"--host={host}"], {"BATON_API_KEY": key})
    assert (settings.exposure_warning() is not None) == warns


def test_the_warning_is_printed(tmp_path):
    # No host has this address, so the gateway ends before it listens.
    result = run_module("baton.gateways", "--host=192.0.2.1", f"--state-dir={tmp_path}")
    assert "listens on 192.0.2.1 without an API key" in result.stderr
    assert result.returncode == 1 and "error: cannot listen on 192.0.2.1" in result.stderr


def test_tls(tmp_path, frontend):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    making = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=gateway"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([program("openssl", "openssl"), *making.split(), *files], check=True)
    flags = (f"--tls-cert-path={cert}", f"--tls-key-path={key}")
    with running_gateway(tmp_path, [frontend.url], *flags) as gateway:
        trust = ssl.create_default_context(cafile=cert)
        connection = http.client.HTTPSConnection("127.0.0.1", gateway.port, context=trust)
        connection.request("GET", "/v1/held", headers=gateway.headers)
        assert connection.getresponse().read(len(FIRST)) == FIRST
        connection.close()
        wait_until(lambda: not frontend.holding, "the request's end")
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            gateway.get("/live")
    result = run_module("baton.gateways", flags[0], f"--tls-key-path={cert}")
    assert result.returncode == 1 and "PEM files that belong together" in result.stderr


def test_with_no_key_and_pinning_allowed_only_the_request_id_is_dropped(tmp_path, frontend):
    pinned = {"nvext": {"decode_worker_id": 5}}
    with running_gateway(tmp_path, [frontend.url], "--allow-worker-pinning", key=None) as gateway:
        gateway.post("/v1/x", pinned, {"X-DP-Rank": "1", "X-Dynamo-Request-Id": "1"})
    (seen,) = frontend.seen
    assert json.loads(seen.body) == pinned
    assert "x-dp-rank" in seen.headers and "x-dynamo-request-id" not in seen.headers


def test_requests_spread_over_the_frontends_that_serve(tmp_path):
    one, two = ScriptedFrontend(), ScriptedFrontend()

    def shares():
        one.seen, two.seen = [], []
        assert [gateway.post("/v1/x", {}).status for _ in range(6)] == [200] * 6
        return len(one.seen), len(two.seen)

    with running_gateway(tmp_path, [one.url, two.url]) as gateway:
        with one:
            assert shares() == (6, 0)
            with two:
                wait_until(lambda: shares() == (3, 3), "the second frontend's turn")
                with gateway.sent("GET", "/v1/held"):
                    wait_until(lambda: one.holding or two.holding, "a busy frontend")
                    assert shares() == ((0, 6) if one.holding else (6, 0))
                assert gateway.get("/v1/x?status=404").status == 404
                wait_until(lambda: shares() == (3, 3), "two idle frontends")
                two.models = []  # as just after a restart
                assert shares() == (6, 1)
                assert shares() == (6, 0)
                two.models = ["model"]
                wait_until(lambda: shares() == (3, 3), "its return")
                two.models = []
                assert [gateway.get("/health").status for _ in range(2)] == [200, 200]
        reply = gateway.get("/v1/models")
        assert (reply.status, reply.json()["error"]["message"]) == (503, "no frontend answers")


async def test_a_frozen_frontend_does_not_hold_up_the_list_of_models(frontend, monkeypatch):
    monkeypatch.setattr("baton.gateways.frontend_client._LIST_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        urls = [f"http://127.0.0.1:{frozen.getsockname()[1]}", frontend.url]
        async with asyncio.timeout(20), FrontendClient(urls) as frontends:
            assert await frontends.models() == ["model"]


def test_it_beats_and_on_sigterm_finishes_what_is_open(tmp_path, frontend):
    state_dir = StateDir(tmp_path)
    with running_gateway(tmp_path, [frontend.url]) as gateway:
        assert [(each.role, each.state) for each in live_members(state_dir)] == [
            ("gateway", "ready")
        ]
        (record,) = state_dir.members.glob("*.json")
        beat = record.stat().st_mtime_ns
        wait_until(lambda: record.stat().st_mtime_ns > beat, "a heartbeat")
        with (
            gateway.sent("POST", "/v1/x", b"{", {"Content-Length": "2"}) as upload,
            gateway.sent("GET", "/v1/held") as stream,
        ):
            response = stream.getresponse()
            gateway.process.send_signal(signal.SIGTERM)
            wait_until(lambda: live_members(state_dir)[0].state == "draining", "the drain")
            upload.send(b"}")
            assert upload.getresponse().read() == b"answered"
            upload.request("GET", "/health")
            assert upload.getresponse().status == 503
            with pytest.raises(ConnectionRefusedError):
                gateway.get("/live")
            frontend.release.set()
            assert response.read() == FIRST + LAST
        assert gateway.wait() == 0


def test_the_drain_has_an_end(tmp_path, frontend):
    with (
        running_gateway(tmp_path, [frontend.url], "--drain-seconds=0") as gateway,
        gateway.sent("GET", "/v1/held") as stream,
    ):
        response = stream.getresponse()
        assert gateway.stop() == 0
        with pytest.raises(http.client.IncompleteRead):
            response.read()
        assert "Ended 1 open requests" in gateway.output
