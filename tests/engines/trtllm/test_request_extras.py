"""Prompt logprobs, stop reasons, priorities and trace headers."""

import pytest

from tests.support.trtllm import CURRENT, LEGACY

PROMPT = tuple(range(10, 50))
on_current = pytest.mark.parametrize("release", [CURRENT])


@on_current
@pytest.mark.parametrize("alternatives", [0, 3])
async def test_scoring_an_answer_gives_its_logprobs_with_a_warm_cache_too(start, alternatives):
    adapter = await start()
    (answer,) = (await adapter.answer(logprobs=alternatives, temperature=1)).choices
    scored = PROMPT + answer.token_ids
    for _ in range(2):
        response = await adapter.answer(scored, prompt_logprobs=alternatives, n=2)
        first, second = (choice.prompt_logprobs for choice in response.choices)
        assert first == second and len(first) == len(scored) - 1
        assert [(p.chosen, p.top) for p in first[-12:]] == [
            (p.chosen, p.top) for p in answer.logprobs
        ]
        assert all(entry.rank >= 1 for entry in first)
    await adapter.tokens(range(100, 140))
    await adapter.until(lambda: adapter.events[-1].token_ids[0] == 100)
    assert [event.token_ids[0] for event in adapter.events] == [10, 100]


@on_current
@pytest.mark.parametrize(
    "options", [{}, {"stopping": {"max_tokens": 1}}, {"temperature": 1, "seed": 3}], ids=str
)
async def test_split_prompt_logprobs_equal_unsplit_ones(start, options):
    prefill, decode = await start("prefill"), await start("decode")
    await prefill.tokens()
    options = options | {"prompt_logprobs": 2}
    split = await decode.finish(await prefill.ticket(**options), **options)
    assert split.choices == (await decode.answer(**options)).choices
    assert len(split.choices[0].prompt_logprobs) == len(PROMPT) - 1
    assert ("recomputed" in decode.outcomes) == ("seed" in options)
    await prefill.until_idle()


@on_current
async def test_prompt_logprobs_survive_a_failed_transfer(start):
    timeout = "--kv-transfer-timeout-seconds=0.2"
    prefill, decode = await start("prefill", timeout), await start("decode", timeout)
    ticket = await prefill.ticket(prompt_logprobs=1)
    await prefill.until_idle()
    split = await decode.finish(ticket, prompt_logprobs=1)
    assert decode.outcomes == ["recomputed"]
    assert split.choices == (await decode.answer(prompt_logprobs=1)).choices


@on_current
async def test_a_migrated_request_scores_only_the_clients_prompt(start):
    adapter = await start()
    (whole,) = (await adapter.answer(prompt_logprobs=1)).choices
    resumed = await adapter.answer(
        PROMPT + whole.token_ids[:5], request={"resumed_tokens": 5}, prompt_logprobs=1
    )
    assert resumed.choices[0].prompt_logprobs == whole.prompt_logprobs


@pytest.mark.parametrize(
    ("release", "options", "cause"),
    [
        (LEGACY, {"prompt_logprobs": 1}, "does not support echo or prompt_logprobs"),
        (CURRENT, {"prompt_logprobs": 21}, "between 0 and 20"),
        (CURRENT, {"prompt_logprobs": 20, "n": 128, "prompt": range(100)}, "limit is 262,144"),
        (CURRENT, {"request": {"priority": 1.5}}, "priority is 1.5"),
    ],
)
async def test_what_cannot_be_given_is_refused(start, options, cause):
    failure = (await (await start()).answer(**options)).failure
    assert failure.kind == "invalid_request" and cause in failure.message


async def test_a_choice_names_the_token_that_stopped_it(start):
    adapter = await start()
    (whole,) = (await adapter.answer()).choices
    stopping = {"stop_token_ids": (0, whole.token_ids[3])}
    (stopped,) = (await adapter.answer(stopping=stopping)).choices
    assert (whole.stop_reason, stopped.stop_reason) == (None, whole.token_ids[3])


async def test_priority_and_trace_headers_reach_both_engines(start, release):
    prefill, decode = await start("prefill"), await start("decode")
    headers = {"traceparent": "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"}
    extras = {"priority": 0.75, "trace_headers": tuple(headers.items())}
    ticket = (await prefill.answer(request=extras | {"phase": "prefill"})).ticket
    await decode.tokens(request=extras | {"phase": "decode", "ticket": ticket})
    for (call,) in (prefill.calls, decode.calls):
        assert call["trace_headers"] == headers
        assert call.get("priority") == (0.75 if release == CURRENT else None)
