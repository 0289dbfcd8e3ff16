"""A RunPod worker whose graph has two models, of which one is down."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from baton.gateways.runpod import main
from baton.gateways.runpod.handler import Handler
from baton.gateways.runpod.settings import RunpodSettings
from baton.runtime.members import Member


@pytest.fixture
async def frontend():
    """It lists the model `a`, and `b` as well once it has been asked `absent_for` times."""
    state = SimpleNamespace(absent_for=3)

    def listed():
        return ["a"] if state.absent_for > 0 else ["a", "b"]

    async def models(_):
        state.absent_for -= 1
        return web.json_response({"data": [{"id": name} for name in listed()]})

    async def complete(request):
        if (model := (await request.json())["model"]) in listed():
            return web.json_response({"model": model})
        return web.json_response({"message": "Model not found"}, status=404)

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
    async with TestServer(app, host="127.0.0.1") as server:
        state.url = f"http://127.0.0.1:{server.port}"
        yield state


async def test_a_job_waits_for_its_own_model_and_not_for_a_wrong_name(frontend):
    handler = Handler(frontend.url, "a", RunpodSettings(), str, ["b"])
    async with asyncio.timeout(30):
        assert await handler.whole({"input": {"prompt": "Hi", "model": "b"}}) == [{"model": "b"}]
        wrong = await handler.whole({"input": {"prompt": "Hi", "model": "c"}})
    assert wrong["error"]["code"] == 404


async def test_the_worker_ends_once_any_model_is_lost_for_good(frontend, monkeypatch):
    frontend.absent_for = 100
    members = [
        Member("a-0", "decode", 1, "failed", model="a"),
        Member("a-1", "decode", 1, "restarting", model="a"),
        Member("b-0", "decode", 1, "failed", model="b"),
    ]
    monkeypatch.setattr(main, "processes", lambda _: members)
    process = SimpleNamespace(cause=asyncio.Event().wait)
    graph = SimpleNamespace(url=frontend.url, state_dir=None, process=process)
    cause = await asyncio.wait_for(main._wait_for_failure(graph, ["a", "b"]), 30)
    assert cause == "the graph cannot serve without b-0"
