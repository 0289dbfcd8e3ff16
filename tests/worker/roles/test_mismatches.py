"""Workers that join one another, over a stand-in for Dynamo's request plane."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from msgspec.structs import replace

from baton.contract import Numerics
from baton.contract.background import Tasks
from baton.settings.resolve import resolve
from baton.worker.roles import coordinator
from baton.worker.roles.profile import profile_of
from tests.support.scripted_client import INFO

H100 = Numerics(True, "NVIDIA H100", "bfloat16", "1.0", "2.11.0", "3.6.0", "13.0")
H200 = replace(H100, device="NVIDIA H200")
FAST = replace(H100, exact=False)


def profile(role, numerics):
    worker = resolve(["--model=m", "--engine=builtin", f"--disaggregation-mode={role}"], {})
    layout = replace(INFO.layout, dtype=(numerics or H100).dtype)
    info = replace(INFO, numerics=numerics, layout=layout)
    return profile_of(worker, info, Path("m"), serves_files=True)


@pytest.fixture
def join(monkeypatch, caplog):
    """Workers get the ids 1, 2 and so on. It returns the warnings of them all."""
    monkeypatch.setattr(coordinator, "_DISCOVERY_SECONDS", 0)
    handlers = {}

    async def direct(body, worker_id, annotated):
        return handlers[worker_id](json.loads(json.dumps(body)), None)

    async def join_one(worker_id, own):
        endpoint = Mock(
            connection_id=lambda: worker_id,
            serve_endpoint=AsyncMock(side_effect=lambda it: handlers.update({worker_id: it})),
            client=AsyncMock(return_value=Mock(instance_ids=lambda: list(handlers), direct=direct)),
        )
        runtime, membership = Mock(endpoint=lambda _: endpoint), SimpleNamespace(state="ready")
        await coordinator.RoleCoordinator(runtime, own, membership, Tasks()).join(may_move=False)

    async def run(*profiles, together=False):
        joins = [join_one(worker_id, own) for worker_id, own in enumerate(profiles, 1)]
        for step in [asyncio.gather(*joins)] if together else joins:
            await step
        return sorted(caplog.messages)

    return run


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(
    ("first", "second"),
    [("prefill", "decode"), ("decode", "decode"), ("aggregated", "aggregated")],
)
async def test_each_of_two_kinds_of_gpu_names_the_other_once(join, first, second, together):
    warnings = await join(profile(first, H100), profile(second, H200), together=together)
    assert sorted(warning.partition(". Both serve, but")[0] for warning in warnings) == sorted(
        f"This worker differs from the {peer}: device is 'NVIDIA {here}' here and "
        f"'NVIDIA {there}' there"
        for peer, here, there in (
            (f"{first} worker 1", "H200", "H100"),
            (f"{second} worker 2", "H100", "H200"),
        )
    )


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (FAST, "1: numerics is 'fast' here and 'exact' there. Both"),
        (None, "1: numerics is 'fast' here and 'exact' there. Both"),
        (
            replace(H100, baton="1.1", triton="3.7.0"),
            "1: baton is '1.1' here and '1.0' there; triton is '3.7.0' here and '3.6.0' there.",
        ),
    ],
)
async def test_the_fields_that_differ_are_named(join, other, words):
    newcomers, _ = await join(profile("decode", H100), profile("decode", other))
    assert words in newcomers


async def test_one_warning_covers_the_layout_and_the_numerics(join):
    other = profile("prefill", replace(H200, dtype="float16"))
    newcomers, _ = await join(profile("decode", H100), other)
    assert newcomers.count("dtype is") == 1
    assert "device is 'NVIDIA H200' here and 'NVIDIA H100' there. No KV cache will" in newcomers


@pytest.mark.parametrize(
    ("role", "ours", "theirs"),
    [
        ("prefill", H100, H100),
        ("prefill", FAST, replace(H200, exact=False)),
        ("prefill", None, None),
        ("encode", H100, None),
    ],
)
async def test_workers_that_agree_or_promise_nothing_stay_quiet(join, role, ours, theirs):
    other = profile(role, theirs)
    assert await join(replace(profile("decode", ours), handoff=other.handoff), other) == []
