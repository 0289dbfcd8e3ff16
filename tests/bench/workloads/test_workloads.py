import operator
import statistics
from itertools import pairwise, takewhile

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from baton.bench.workloads.prompts import PromptWriter, load_tokenizer
from baton.bench.workloads.shifting import Phase, Shifting
from baton.bench.workloads.synthetic import Fixed, Lengths, Mixed, MultiTurn, SharedPrefix
from baton.bench.workloads.workload import (
    Span,
    arrival_times,
    closed_loop,
    reusable_tokens,
    warm_up_for,
)
from tests.support.processes import run_module

VARIED = {"input_tokens": Lengths(5, 40), "output_tokens": Lengths(1, 9)}
RECIPES = [Fixed(**VARIED), SharedPrefix(**VARIED), MultiTurn(**VARIED)]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_seed_alone_decides_a_workload(recipe):
    assert recipe.calls(3) == recipe.calls(3) != recipe.calls(4)


def test_a_range_includes_both_of_its_ends():
    calls = Fixed(requests=200, input_tokens=Lengths(3, 6)).calls(0)
    assert {call.input_tokens for call in calls} == {3, 4, 5, 6}


@pytest.mark.parametrize("recipe", RECIPES)
def test_reusable_tokens_are_the_prefixes_that_the_real_prompts_share(recipe):
    calls = recipe.calls(0)
    prompts = [PromptWriter(0).token_ids(call.prompt) for call in calls]
    assert list(map(len, prompts)) == [call.input_tokens for call in calls]
    for index, reusable in enumerate(reusable_tokens(calls)):
        shared = [
            sum(takewhile(bool, map(operator.eq, prompts[index], p))) for p in prompts[:index]
        ]
        assert reusable <= max(shared, default=0) <= reusable + 2  # a token may match by chance


def test_each_prefix_is_computed_once():
    calls = SharedPrefix(requests=12, prefixes=3, prefix_tokens=Lengths(100, 100)).calls(0)
    assert sum(reusable_tokens(calls)) == 9 * 100


def test_a_turn_extends_the_one_before_and_rounds_differ_in_order():
    calls = MultiTurn(conversations=8, turns=3).calls(0)
    for call in calls[8:]:
        before = calls[call.after]
        assert call.prompt[: len(before.prompt)] == before.prompt
        assert call.input_tokens == before.input_tokens + before.output_tokens + 32
    rounds = {tuple(call.prompt[0].key for call in calls[n : n + 8]) for n in (0, 8, 16)}
    assert [len(set(each)) for each in rounds] == [8, 8, 8]


def test_long_prompts_have_times_and_streams_have_slots():
    recipe = Mixed(requests=3, long_requests=2, long_rate=0.5)
    workload = recipe.with_long_prompts(closed_loop(recipe.calls(0), 3), 0)
    expected = [("stream", None, 32)] * 3 + [("long", 2, 1500), ("long", 4, 1500)]
    assert [(c.group, c.arrival, c.input_tokens) for c in workload.calls] == expected
    assert workload.concurrency == 3


def test_poisson_gaps_have_the_rate_as_mean_and_spread():
    gaps = [b - a for a, b in pairwise(arrival_times(5000, 20, "poisson", 0))]
    assert statistics.mean(gaps) == pytest.approx(0.05, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(0.05, rel=0.05)


def test_warming_up_leaves_nothing_for_the_workload_in_a_cache():
    workload = closed_loop(Fixed(requests=2).calls(0), 2)
    warm_up = warm_up_for(workload, 3)
    assert reusable_tokens([*warm_up.calls, *workload.calls]) == [0] * 5


def trained_tokenizer(splitter, decoder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoder
    words = [a + b + c for a in "bdfglmst" for b in "aeiou" for c in ("", "n", "rt", "ll")]
    trainer = trainers.BpeTrainer(vocab_size=400, show_progress=False)
    tokenizer.train_from_iterator([" ".join(words)] * 3, trainer)
    return tokenizer


def test_text_comes_back_as_the_same_tokens(tiny_model):
    prompt = [Span("a", 300), Span("b", 41)]
    for tokenizer in (
        load_tokenizer(tiny_model),
        trained_tokenizer(pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()),
        trained_tokenizer(pre_tokenizers.Metaspace(), decoders.Metaspace()),
    ):
        writer = PromptWriter(1, tokenizer)
        assert tokenizer.encode(writer.text(prompt)).ids == writer.token_ids(prompt)


def test_workloads_load_without_the_load_generator():
    result = run_module("baton.bench.workloads.flags", env={"PYTHONPROFILEIMPORTTIME": 1})
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert {"baton.bench.workloads.synthetic", "baton.bench.workloads.trace"} <= loaded
    assert not loaded & {"aiohttp", "numpy", "torch", "baton.bench.serving.load_generator"}


def test_phases_keep_their_rates_and_fade_into_each_other():
    phases = (
        Phase(100, 40, Lengths(900, 900), Lengths(5, 5)),
        Phase(100, 20, Lengths(9, 9), Lengths(500, 500)),
    )
    calls = Shifting(phase=phases, ramp_seconds=40).calls(0)
    assert [call.arrival for call in calls] == sorted(call.arrival for call in calls)
    first, second = ([c.arrival for c in calls if c.input_tokens == n] for n in (900, 9))
    assert (len(first), len(second)) == pytest.approx((4000, 2000), rel=0.05)
    assert 80 < min(second) < 90 < 110 < max(first) < 120
    assert sum(time > 100 for time in first) == pytest.approx(40 * 20 / 4, rel=0.2)
