"""The checks in which the prefill worker goes away between its ticket and decode's pull."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import psutil

from baton.doctor.findings import Finding, ok
from baton.doctor.trtllm.answer_checks import ANSWER_TOKENS, prompt_of, require_transfers
from baton.doctor.trtllm.deployment import Deployment
from baton.doctor.trtllm.processes import kill
from baton.doctor.trtllm.waiting import CheckFailed, until, within
from baton.errors import BatonError
from baton.graph.control.client import call_leader
from baton.runtime.lifecycle import in_thread

_OPEN_REQUESTS = "dynamo_component_inflight_requests"
_EXIT_SECONDS = 30  # beyond the time that the adapter gives the engine to shut down


async def check_draining(deployment: Deployment) -> Finding:
    await _restore_prefill(deployment)
    before = await deployment.metrics("decode")
    # Long enough for a worker that does not wait to leave, and well short of the blocks' timeout.
    seconds = deployment.deadlines.transfer / 4
    async with _pull_held_back(deployment, "draining") as answer:
        deployment.processes("prefill")[0].terminate()
        await asyncio.sleep(seconds)
        if deployment.member("prefill").state != "draining":
            raise CheckFailed("the prefill worker left before decode had pulled its blocks")
    await answer
    require_transfers(deployment, await deployment.metrics("decode") - before, 1)
    pulled_at = time.monotonic()
    timeout = deployment.deadlines.transfer + _EXIT_SECONDS
    await _until_prefill_ends(deployment, timeout, "after the pull, prefill did not leave")
    if deployment.member("prefill").state == "failed":
        cause = deployment.logged("prefill-0 exited", "prefill-0 was killed")
        raise CheckFailed(f"the prefill worker failed as it stopped: {cause or 'see its log'}")
    return ok(
        "draining",
        f"a stopping prefill worker kept its blocks for {seconds:g} s, and left "
        f"{time.monotonic() - pulled_at:.1f} s after the open answer had finished",
    )


async def check_failover(deployment: Deployment) -> Finding:
    """After the drain the prefill worker is new to decode, which is the harder case."""
    await _restore_prefill(deployment)
    async with _pull_held_back(deployment, "failover") as answer:
        kill(deployment.processes("prefill"))
    killed_at = time.monotonic()
    timeout = 2 * deployment.deadlines.transfer + deployment.deadlines.report
    async with within(timeout, "a request whose prefill worker was killed was not answered"):
        await answer
    seconds = time.monotonic() - killed_at
    return ok("failover", f"a request was answered {seconds:.1f} s after its prefill worker's kill")


async def _until_prefill_ends(deployment: Deployment, seconds: float, problem: str) -> None:
    async def has_ended() -> bool:
        return deployment.member("prefill").state in ("stopped", "failed")

    await until(has_ended, seconds, problem)


async def _restore_prefill(deployment: Deployment) -> None:
    """Start the prefill worker again if an earlier check has ended it."""
    if deployment.member("prefill").state == "ready":
        return
    with contextlib.suppress(CheckFailed):  # it has gone already
        kill(deployment.processes("prefill"))
    one_worker = {"group": "prefill", "replicas": 1}
    try:
        await _until_prefill_ends(deployment, _EXIT_SECONDS, "the last one did not end")
        async with within(deployment.deadlines.start, "it was not ready"):
            await in_thread(call_leader, deployment.graph.state_dir, "scale", one_worker)
    except BatonError as error:
        fix = "see with `nvidia-smi` whether the last one's ranks still hold the GPU; report it"
        raise CheckFailed(f"another prefill worker did not start: {error}", fix) from None


@contextlib.asynccontextmanager
async def _pull_held_back(deployment: Deployment, name: str) -> AsyncIterator[asyncio.Task[str]]:
    """A request whose ticket has reached decode, whose engine is paused for the block's length."""

    async def has_ticket() -> bool:
        if answer.done():
            await answer
            raise CheckFailed("a request was answered while the decode engine was paused")
        return (await deployment.metrics("decode")).value(_OPEN_REQUESTS) > 0

    # Only Baton's process around the engine: the ranks run on, as they would in a real delay.
    engines = deployment.processes("decode")[0].children()
    for process in engines:
        process.suspend()
    answer = asyncio.create_task(deployment.complete(prompt_of(name), ANSWER_TOKENS))
    try:
        await until(has_ticket, deployment.deadlines.answer, "no ticket reached decode")
        yield answer
    except BaseException:
        answer.cancel()
        await asyncio.gather(answer, return_exceptions=True)
        raise
    finally:
        for process in engines:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
