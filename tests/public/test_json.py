"""Programs that read the JSON of `baton bench` and `baton plan` find the released keys."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.processes import run_module
from tests.support.public import PUBLIC, listed

LIMITS = "--ttft 1s --itl 30ms --pause 1s"


def key_paths(value, path):
    """Each key at any depth, as `format.key.key`. A list adds nothing to the path."""
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, path)}
    if isinstance(value, dict):
        return {path}.union(*(key_paths(item, f"{path}.{key}") for key, item in value.items()))
    return {path}


@pytest.fixture
def missing_keys(tmp_path):
    def run(name, flags, *more):
        path = tmp_path / "result.json"
        result = run_module("baton", *flags.split(), *more, "--json", path)
        assert result.returncode == 0, result.stderr
        report = json.loads(path.read_text())
        assert (report["format"], report["version"]) == (name, 1)
        released = {line for line in listed("json_keys.txt") if line.startswith(f"{name}.")}
        assert released
        return released - key_paths(report, name)

    return run


def test_a_plan_from_stored_step_times_has_the_released_keys(missing_keys):
    flags = f"plan --gpus 3 --jobs 1 --phase 10 8 2000-6000 100-200 {LIMITS}"
    stored = PUBLIC / "files" / "step_times.json"
    assert missing_keys("baton-plan", flags, "--step-times", stored) == set()


def completion_server():
    async def complete(_):
        first = {"choices": [{"text": "a"}]}
        last = {"choices": [{"text": "b", "finish_reason": "length"}]}
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in (first, last))
        return web.Response(text=events, content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    return TestServer(app)


async def test_a_benchmark_has_the_released_keys(missing_keys):
    async with completion_server() as server:
        flags = f"bench --requests 2 --model m --url {server.make_url('/v1')} {LIMITS}"
        assert await asyncio.to_thread(missing_keys, "baton-bench", flags) == set()
