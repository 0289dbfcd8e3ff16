"""The checks that rest on what the engine reports: KV events and iteration statistics."""

import asyncio

from baton.bench.report.outcome import Outcome
from baton.bench.serving.stream import StreamError, StreamReader
from baton.doctor.findings import Finding, ok, warning
from baton.doctor.trtllm.answer_checks import ANSWER_TOKENS, prompt_of
from baton.doctor.trtllm.deployment import Deployment
from baton.doctor.trtllm.graphs import CONTEXT_TOKENS
from baton.doctor.trtllm.waiting import CheckFailed, until, within
from baton.runtime.route_check import ROUTE_CHECK
from baton.top.scrape import Scrape

_STEPS = "baton_step_time_seconds_count"
_LONG_TOKENS = CONTEXT_TOKENS - 128
_QUIET_SECONDS = 0.5  # several polls of the statistics, and many steps of any model


async def check_kv_events(deployment: Deployment) -> Finding:
    prompt = prompt_of("events")

    async def hit_rate() -> float:
        """No engine sees this request, so only events can raise its figure."""
        extensions = {"annotations": [ROUTE_CHECK], "extra_fields": ["timing"]}
        async with deployment.request(prompt, 1, nvext=extensions) as response:
            timing = (await response.json()).get("nvext", {}).get("timing", {})
        return float(timing.get("kv_hit_rate") or 0)

    await deployment.complete(prompt, ANSWER_TOKENS)
    problem = "the router did not hear of a prompt's cached blocks"
    await until(hit_rate, deployment.deadlines.report, problem)
    return ok("kv-events", f"the router finds {await hit_rate():.0%} of a served prompt cached")


async def check_statistics(deployment: Deployment) -> Finding:
    before = {role: await deployment.metrics(role) for role in ("prefill", "decode")}
    await deployment.complete(prompt_of("statistics"), ANSWER_TOKENS)
    for role, earlier in before.items():
        latest = await _until_reported(deployment, role, earlier)
    blocks = latest.value("baton_kv_blocks")
    return ok("statistics", f"both engines report their steps; decode has {blocks:.0f} KV blocks")


async def _until_reported(deployment: Deployment, role: str, earlier: Scrape) -> Scrape:
    async def has_stepped() -> bool:
        return (await deployment.metrics(role) - earlier).value(_STEPS) > 0

    await until(has_stepped, deployment.deadlines.report, f"the {role} engine reported no step")
    latest = await deployment.metrics(role)
    if not latest.value("baton_kv_blocks"):
        raise CheckFailed(f"the {role} engine's statistics do not give the use of its KV blocks")
    return latest


async def check_cancelling(deployment: Deployment) -> Finding:
    """Only the engine's own count of steps shows whether it went on without a reader."""
    before = await _idle_metrics(deployment)
    await _leave_in_mid_answer(deployment)
    growth = await _idle_metrics(deployment) - before
    steps = growth.value(_STEPS)
    if steps > 0.9 * _LONG_TOKENS:
        raise CheckFailed(
            f"the engine ran {steps:.0f} steps for an answer of {_LONG_TOKENS} tokens, "
            "though its client had left at the start"
        )
    text = f"the engine stopped after {steps:.0f} of {_LONG_TOKENS} steps when the client left"
    if (held := growth.value("baton_kv_blocks", state="active")) > 0:
        fix = "report it; the router takes such a worker for busier than it is"
        return warning("cancelling", f"{text}, but reports {held:.0f} more blocks in use", fix)
    return ok("cancelling", f"{text}, and freed its blocks")


async def _leave_in_mid_answer(deployment: Deployment) -> None:
    outcome = Outcome(index=0, due=0, sent=0)
    reader = StreamReader(outcome)
    usage = {"include_usage": True, "continuous_usage_stats": True}
    prompt = prompt_of("cancelled", words=24)
    async with deployment.request(prompt, _LONG_TOKENS, stream=True, stream_options=usage) as reply:
        async for data in reply.content.iter_any():
            try:
                reader.feed(data, 0)
            except StreamError as error:
                raise CheckFailed(f"an answer failed {error}") from None
            if outcome.streamed_tokens > 1:  # the first comes from prefill, before the transfer
                reply.close()
                return
    raise CheckFailed("a streamed answer ended before its second token")


async def _idle_metrics(deployment: Deployment) -> Scrape:
    """Decode's metrics, once its engine has stopped stepping."""
    async with within(deployment.deadlines.answer, "the decode engine did not come to rest"):
        latest = await deployment.metrics("decode")
        while True:
            await asyncio.sleep(_QUIET_SECONDS)
            earlier, latest = latest, await deployment.metrics("decode")
            if not (latest - earlier).value(_STEPS) and not latest.value("baton_requests"):
                return latest
