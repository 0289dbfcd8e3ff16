"""Biases, penalties, bans, guides and processors, against a plain loop over `transformers`."""

import asyncio
import json
import random
import re
import shutil
import sys
import threading
from collections import Counter
from pathlib import Path
from queue import Queue

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

from baton.contract import ChildProcessClient, Guide, Sampling
from baton.contract.limits import MAX_GUIDE_CHARACTERS
from baton.engines.builtin.core import SequenceGroup
from baton.engines.builtin.sampling import logits_processing
from baton.engines.builtin.sampling.processor_builder import LogitsProcessorBuilder
from baton.engines.builtin.sampling.state import BadWords
from tests.support import exactness
from tests.support.engines import GREEDY, BuiltinKit, answer, outcome, request, running, until_idle
from tests.support.processes import wait_until

PROMPT = tuple(range(40, 60))
FEW = tuple(range(50, 66))  # so that tokens repeat, in the prompt too
BIAS = ((5, 100.0), *((token, token % 5 - 1.5) for token in FEW))  # 5 is not allowed
SETTINGS = [
    replace(GREEDY, allowed_token_ids=FEW, **options)
    for options in (
        {},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        {"presence_penalty": 0.8},
        {"frequency_penalty": 0.5},
        {"frequency_penalty": 1.0, "presence_penalty": -1.0, "repetition_penalty": 1.2},
        {"banned_sequences": ((50,), *((token, token) for token in FEW))},
        {"logit_bias": BIAS},
        {"logit_bias": BIAS, "repetition_penalty": 1.7},
    )
]


def reference_answer(model, sampling, length):
    output = []
    while len(output) < length:
        context = torch.tensor([[*PROMPT, *output]])
        with torch.no_grad():
            logits = model(context).logits[:, -1]
        for token, bias in sampling.logit_bias:
            logits[0, token] += bias
        scores = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(context, logits)[0]
        for token, count in Counter(output).items():
            scores[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
        for *start, last in sampling.banned_sequences:
            if output[len(output) - len(start) :] == start:
                scores[last] = -torch.inf
        output.append(max(sampling.allowed_token_ids, key=lambda token: scores[token]))
    return tuple(output)


def failing(info):
    """A logits processor whose seed says where it raises."""
    if info.sampling.seed == 1:
        raise KeyError("in the factory")
    return (lambda *_: 1 / 0) if info.sampling.seed == 2 else None


@pytest.fixture
async def engine(tiny_model):
    async with running(BuiltinKit(tiny_model).spec(overlap=True)) as client:
        yield client
        await until_idle(client)


async def tokens(engine, asked):
    [(token_ids, _)] = outcome(await answer(engine, asked))
    return token_ids


async def test_each_row_of_a_batch_has_its_own_biases_penalties_and_bans(engine, tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    actual = await asyncio.gather(*(tokens(engine, request(PROMPT, 30, each)) for each in SETTINGS))
    assert actual == [reference_answer(model, each, 30) for each in SETTINGS]
    assert len(set(actual)) == len(SETTINGS)


@pytest.mark.parametrize("sampling", SETTINGS[3:])
async def test_a_resumed_answer_goes_on_as_if_it_had_never_stopped(engine, sampling):
    whole = await tokens(engine, request(PROMPT, 30, sampling))
    rest = await tokens(engine, request(PROMPT + whole[:9], 21, sampling, resumed_tokens=9))
    assert rest == whole[9:]


async def test_a_bias_changes_no_logprob_and_yields_to_a_guide(engine):
    biased = replace(GREEDY, logit_bias=((70, 100.0), (68, 50.0)), logprobs=3)  # d and b
    forced = replace(biased, logit_bias=(), allowed_token_ids=(70,))
    actual, expected = [await answer(engine, request(PROMPT, 4, each)) for each in (biased, forced)]
    assert exactness.bits(actual) == exactness.bits(expected)
    guided = replace(biased, guide=Guide("regex", "[a-c]+"))
    assert await tokens(engine, request(PROMPT, 4, guided)) == (68,) * 4


async def test_long_lists_of_biases_give_the_bits_of_short_ones(engine, monkeypatch):
    biases = (BIAS[1:], (), exactness.BIAS, BIAS[1:3])
    requests = [request(PROMPT, 8, Sampling(seed=1, n=2, logit_bias=each)) for each in biases]
    expected = await exactness.together(engine, requests, 0)
    assert expected[0] != expected[1] != expected[2]
    monkeypatch.setattr(logits_processing, "_MAX_SHORT_BIAS", 2)
    assert await exactness.together(engine, requests, 0) == expected


async def test_min_tokens_holds_back_exactly_that_many(engine):
    either = Sampling(seed=1, temperature=100, allowed_token_ids=(5, 6, 7, 8))
    lengths = [
        len(
            await tokens(
                engine,
                request(PROMPT, 30, replace(either, seed=seed), stop=[6, 7, 8], min_tokens=4),
            )
        )
        for seed in range(10)
    ]
    assert min(lengths) == 5


def test_a_factory_that_hangs_shows_as_a_count_that_stands_still():
    may_finish, posted = threading.Event(), Queue()
    builder = LogitsProcessorBuilder("any", [lambda _: may_finish.wait(20) and None])
    builder.build(SequenceGroup(request(PROMPT), 1), posted.put)
    assert builder.thread_progress() == {"logits processor": 0}
    may_finish.set()
    assert posted.get(timeout=20).failure is None
    wait_until(lambda: builder.thread_progress() == {}, "an idle thread")
    builder.close()


def test_a_factory_that_exits_fails_its_request():
    posted, builder = Queue(), LogitsProcessorBuilder("any", [sys.exit])
    builder.build(SequenceGroup(request(PROMPT), 1), posted.put)
    assert "SystemExit" in posted.get(timeout=20).failure.message
    builder.close()


def test_the_index_of_banned_words_agrees_with_a_search():
    rng = random.Random(0)
    for _ in range(300):
        words = [tuple(rng.choices(range(3), k=rng.randint(1, 4))) for _ in range(rng.randrange(9))]
        prompt, output = rng.choices(range(3), k=3), rng.choices(range(3), k=rng.randrange(6))
        banned = {w[-1] for w in words if (*output, w[-1])[-len(w) :] == w}
        assert set(BadWords(words).after(prompt + output, len(prompt))) == banned


async def test_a_processor_that_raises_fails_its_own_request(tiny_model):
    async with running(
        BuiltinKit(tiny_model).spec(logits_processors=[f"{__name__}:failing"])
    ) as engine:
        requests = [request(PROMPT, 9, Sampling(seed=seed)) for seed in range(3)]
        sound, *failed = await asyncio.gather(*(answer(engine, each) for each in requests))
        await until_idle(engine)
    assert sound.reason == "length"
    assert [each.failure.kind for each in failed] == ["internal"] * 2
    assert "in the factory" in failed[0].failure.message
    assert "ZeroDivisionError" in failed[1].failure.message


async def test_the_processor_in_the_docs_works(engine, tiny_model, tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/guides/clients.md").read_text()
    (tmp_path / "no_repeats.py").write_text(
        re.search(r"```python\n(# no_repeats.*?)```", page, re.S)[1]
    )
    monkeypatch.syspath_prepend(tmp_path)
    asked = request(PROMPT, 40, replace(GREEDY, allowed_token_ids=FEW[:8]))

    def repeats(token_ids):
        triples = list(zip(token_ids, token_ids[1:], token_ids[2:], strict=False))
        return len(triples) - len(set(triples))

    async with running(
        BuiltinKit(tiny_model).spec(logits_processors=["no_repeats:factory"])
    ) as processing:
        assert repeats(await tokens(processing, asked)) == 0 < repeats(await tokens(engine, asked))


@pytest.mark.slow
async def test_the_deepest_guides_that_pass_the_limit_do_not_crash_the_engine(tiny_model):
    count = 8000
    rules = "".join(f"T{index}: T{index + 1}\n" for index in range(count))
    nested = {f"{i}": {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(2000)}
    guides = [
        Guide("grammar", f'start: T0\n{rules}T{count}: "a"'),
        Guide("grammar", f'start: t0\n{rules.lower()}t{count}: "a"'),
        Guide("json", json.dumps({"$defs": nested | {"2000": {}}, "$ref": "#/$defs/0"})),
    ]
    assert all(
        MAX_GUIDE_CHARACTERS * 0.7 < len(each.source) <= MAX_GUIDE_CHARACTERS for each in guides
    )
    async with running(BuiltinKit(tiny_model).spec(), ChildProcessClient) as engine:
        for guide in guides:
            response = await answer(engine, request(PROMPT, 3, replace(GREEDY, guide=guide)))
            assert response.failure is None or response.failure.kind == "invalid_request"
        assert len(await tokens(engine, request(PROMPT, 3))) == 3


async def test_nan_fails_its_own_request_and_no_later_one(tiny_model, tmp_path):
    weights = Path(shutil.copytree(tiny_model, tmp_path / "model"), "model.safetensors")
    tensors = {name: each.clone() for name, each in load_file(weights).items()}
    tensors["model.embed_tokens.weight"][9] = torch.nan
    save_file(tensors, weights)
    async with running(BuiltinKit(weights.parent).spec(num_blocks=1)) as engine:
        before = await tokens(engine, request([5, 6], 4))
        for sampling in (GREEDY, Sampling(top_p=0.5)):
            assert "NaN" in (await answer(engine, request([9] * 20, 4, sampling))).failure.message
        assert await tokens(engine, request([5, 6], 4)) == before
    async with running(BuiltinKit(weights.parent).spec(block_size=1)) as engine:
        assert (await answer(engine, request([5, 6, 9], 4))).failure is not None
        assert await tokens(engine, request([5, 6], 4)) == before
        assert engine.load.prompt_tokens["cached"] == 1
