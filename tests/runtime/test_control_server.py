import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from baton.errors import BatonError
from baton.runtime.control import TOKEN_VARIABLE, control_token
from baton.runtime.control_server import ControlServer, Health
from baton.runtime.fetch import fetch
from baton.runtime.state import StateDir

TOKEN = "0123456789abcdef"
BEARER = f"Bearer {TOKEN}"


@pytest.fixture
async def port():
    async def echo(arguments):
        if "refuse" in arguments:
            raise BatonError(arguments["refuse"])
        return arguments

    async def ask(path, body=None, authorization=None):
        headers = {"Authorization": authorization} if authorization else {}
        status, text = await asyncio.to_thread(fetch, port.url + path, 10, body, headers)
        return status, json.loads(text)

    port = SimpleNamespace(state="ready", ask=ask)
    server = ControlServer(TOKEN, lambda: Health(port.state, 0), {"echo": echo})
    port.url = await server.start("127.0.0.1", 0)
    yield port
    await server.close()


@pytest.mark.parametrize(
    ("state", "statuses"),
    [
        ("starting", [200, 503, 409]),
        ("ready", [200, 200, 200]),
        ("draining", [200, 503, 409]),
        ("failed", [503, 503, 409]),
    ],
)
async def test_liveness_readiness_and_calls_follow_the_state(port, state, statuses):
    port.state = state
    asked = [("/live",), ("/ready",), ("/control/echo", "", BEARER)]
    assert [(await port.ask(*each))[0] for each in asked] == statuses


@pytest.mark.parametrize("authorization", [None, "Bearer ", TOKEN, BEARER[:-1], "Bearer é"])
@pytest.mark.parametrize("name", ["echo", "unknown"])
async def test_a_call_without_the_token_learns_nothing(port, authorization, name):
    assert (await port.ask(f"/control/{name}", "{}", authorization))[0] == 401


async def test_a_call_gets_its_answer_or_the_reason_for_none(port):
    assert await port.ask("/control/echo", '{"a": 1}', BEARER) == (200, {"a": 1})
    assert await port.ask("/control/echo", '{"refuse": "no"}', BEARER) == (409, {"error": "no"})
    for path, body, status in (("other", "{}", 404), ("echo", "[]", 400), ("echo", "{", 400)):
        assert (await port.ask(f"/control/{path}", body, BEARER))[0] == status


async def test_a_taken_port_names_its_flag(port):
    with pytest.raises(BatonError, match="--control-port"):
        await ControlServer(TOKEN, None, {}).start("127.0.0.1", urlsplit(port.url).port)


def test_each_graph_has_one_token_unless_the_environment_gives_it(tmp_path, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with ThreadPoolExecutor(8) as pool:
        (token,) = set(pool.map(control_token, [StateDir(tmp_path / "a")] * 8))
    assert token != control_token(StateDir(tmp_path / "b"))
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    assert control_token(StateDir(tmp_path / "a")) == TOKEN
    monkeypatch.setenv(TOKEN_VARIABLE, "short")
    with pytest.raises(BatonError, match=TOKEN_VARIABLE):
        control_token(StateDir(tmp_path / "a"))
