"""Prompt logprobs against `transformers`, however the request is run, and the memory they take."""

import asyncio
import dataclasses

import pytest
import torch
from msgspec.structs import replace
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM

from baton.contract import Tokens
from baton.contract.limits import MAX_CHOICES
from baton.engines.builtin import start
from baton.engines.builtin.executor import prompt_logprobs
from baton.engines.builtin.sampling.logprobs import token_ranks, top_tokens
from tests.support.engines import (
    BuiltinKit,
    answer,
    outcome,
    request,
    running,
    split_answer,
    ticket_for,
    until_idle,
    watch_batches,
)
from tests.support.paged import random_prompts
from tests.support.scoring import scored, scores
from tests.support.tiny_models import VOCAB_SIZE

PROMPTS = random_prompts([1, 2, 16, 17, 300, 40, 129, 130], VOCAB_SIZE)
PROMPT = PROMPTS[5]
ROUNDING = 1e-4


@pytest.fixture(scope="module")
def kit(tiny_model):
    return BuiltinKit(tiny_model, block_size=16)


@pytest.fixture(scope="module")
def check(tiny_model):
    """Asserts that a response has the prompt logprobs which `transformers` gives."""
    model = AutoModelForCausalLM.from_pretrained(tiny_model)

    def compare(response, prompt, alternatives):
        with torch.no_grad():
            rows = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(dim=1)
        for entry, token_id, row in zip(scores(response), prompt[1:], rows, strict=True):
            assert entry.chosen == pytest.approx(row[token_id].item(), abs=ROUNDING)
            best = pytest.approx(row.topk(alternatives).values.tolist(), abs=ROUNDING)
            assert [value for _, value in entry.top] == best
            assert [row[other].item() for other, _ in entry.top] == best
            margin = row - row[token_id]
            assert (margin > ROUNDING).sum() < entry.rank <= (margin > -ROUNDING).sum()

    return compare


def wrap_lm_head(monkeypatch, wrapper):
    """Engines that start later call `wrapper(lm_head, rows)` instead."""
    load_model = start.load_model

    def load(options, ranks):
        model = load_model(options, ranks=ranks)
        return dataclasses.replace(model, lm_head=lambda rows: wrapper(model.lm_head, rows))

    monkeypatch.setattr(start, "load_model", load)


@pytest.mark.parametrize(
    "limits",
    [{}, {"max_num_tokens": 24, "num_blocks": 24, "overlap": True}],
    ids=["roomy", "squeezed"],
)
async def test_they_equal_those_of_transformers_and_change_no_answer(kit, check, limits):
    requests = [
        scored(prompt, [0, 3, 20][index % 3], max_tokens=6, n=1 + index % 2)
        for index, prompt in enumerate(PROMPTS)
    ]
    twins = [request(r.prompt, 6, replace(r.sampling, prompt_logprobs=None)) for r in requests]
    mixed = [each for pair in zip(twins, requests, strict=True) for each in pair]
    async with running(kit.spec(**limits)) as engine:
        responses = await asyncio.gather(*(answer(engine, each) for each in mixed))
        await until_idle(engine)
    for asked, plain, response in zip(requests, responses[::2], responses[1::2], strict=True):
        check(response, asked.prompt, asked.sampling.prompt_logprobs)
        assert outcome(response) == outcome(plain) and scores(plain) is None


async def test_a_scored_prompt_fills_the_cache_and_does_not_read_it(kit, check):
    async with running(kit.spec()) as engine:
        asked = (scored(PROMPT), request(PROMPT), scored(PROMPT, 2))
        responses = [await answer(engine, each) for each in asked]
    assert [response.cached_tokens for response in responses] == [0, 32, 0]
    check(responses[2], PROMPT, 2)


async def test_prefill_computes_them_and_decode_only_when_the_ticket_lacks_them(kit, check):
    async with running(kit.spec("prefill")) as prefill, running(kit.spec("decode")) as decode:
        for max_tokens in (1, 4):
            check(await split_answer(prefill, decode, scored(PROMPT, 2, max_tokens, 2)), PROMPT, 2)
        await until_idle(prefill, decode)
        assert decode.load.prompt_tokens == {"computed": 0, "cached": 0, "transferred": 40}
        ticket = await ticket_for(prefill, request(PROMPT))
        check(await answer(decode, scored(PROMPT, 2, 4, phase="decode", ticket=ticket)), PROMPT, 2)
        await until_idle(prefill, decode)
        assert decode.load.prompt_tokens == {"computed": 40, "cached": 0, "transferred": 40}


@pytest.mark.parametrize("prefill_knows", [True, False])
async def test_after_a_migration_they_cover_the_clients_prompt(kit, check, prefill_knows):
    resumed = scored(PROMPT + PROMPTS[3], 1, max_tokens=4, resumed_tokens=len(PROMPTS[3]))
    async with running(kit.spec("prefill")) as prefill, running(kit.spec("decode")) as decode:
        seen = resumed if prefill_knows else replace(resumed, resumed_tokens=0)
        ticket = await ticket_for(prefill, seen)
        check(await answer(decode, replace(resumed, phase="decode", ticket=ticket)), PROMPT, 1)
        assert decode.load.prompt_tokens["computed"] == 0


@pytest.mark.parametrize("alternatives", [0, 5])
async def test_only_a_few_rows_of_logits_exist_at_a_time(kit, monkeypatch, alternatives):
    log_softmax, storages, num_rows, num_alive = prompt_logprobs.log_softmax, [], [], []

    def tracked(tensor):
        storages.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    def counting(lm_head, rows):
        num_rows.append(len(rows))
        num_alive.append(sum(not storage.expired() for storage in storages))
        return tracked(lm_head(rows))

    wrap_lm_head(monkeypatch, counting)
    monkeypatch.setattr(prompt_logprobs, "log_softmax", lambda rows: tracked(log_softmax(rows)))
    async with running(kit.spec(max_num_tokens=1024)) as engine:
        num_rows.clear()
        assert len(scores(await answer(engine, scored([7] * 1000, alternatives)))) == 999
    assert (sum(num_rows), max(num_rows), max(num_alive)) == (1000, MAX_CHOICES, 0)


async def test_each_requests_logprobs_travel_in_a_message_of_their_own(kit):
    async with running(kit.spec()) as engine:
        batches = watch_batches(engine)
        # The others arrive during the first one's step, and share the next.
        prompts = [PROMPTS[4]] + [PROMPT] * 8
        await asyncio.gather(*(answer(engine, scored(prompt)) for prompt in prompts))
    assert max(step.batch_size for batch in batches for step in batch.steps) > 1
    assert max(sum(isinstance(f, Tokens) for f in batch.frames) for batch in batches) == 1


async def test_logits_that_are_nan_fail_their_request_alone(kit, monkeypatch):
    def overflowing(lm_head, rows):
        logits = lm_head(rows)
        logits[20:21] = torch.nan
        return logits

    wrap_lm_head(monkeypatch, overflowing)
    async with running(kit.spec()) as engine:
        asked = (scored(PROMPT, n=2), request(PROMPT))
        failed, neighbour = await asyncio.gather(*(answer(engine, each) for each in asked))
        await until_idle(engine)
    assert "the prompt's logits are NaN" in failed.failure.message and not failed.choices
    assert neighbour.reason == "length"


async def test_too_many_values_are_refused(kit):
    async with running(kit.spec()) as engine:
        refused = await answer(engine, scored([7] * 100, 20, n=128))
    assert "268,800 values; the limit is 262,144" in refused.failure.message


def test_ranks_follow_the_order_of_the_alternatives_through_ties():
    logprobs = torch.tensor([[-2.0, -1.0, -2.0, -torch.inf, -1.0]])
    order, _ = top_tokens(logprobs, 5)
    assert order.tolist() == [[1, 4, 0, 2, 3]]
    assert token_ranks(logprobs.expand(5, -1), order[0]).tolist() == [1, 2, 3, 4, 5]
