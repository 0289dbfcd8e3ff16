import argparse
import operator
import statistics
from itertools import pairwise, takewhile

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from baton.bench.workloads.flags import add_workload_flags, dataset_from
from baton.bench.workloads.prompts import PromptGenerator, load_tokenizer
from baton.bench.workloads.synthetic import (
    Fixed,
    LengthRange,
    Mixed,
    MultiTurn,
    SharedPrefix,
    Shifting,
    TrafficPhase,
)
from baton.bench.workloads.workload import (
    Segment,
    arrival_times,
    closed_loop,
    reusable_tokens,
    warm_up_for,
)
from baton.errors import BatonError
from tests.support.processes import run_module

VARIED = {"input_tokens": LengthRange(5, 40), "output_tokens": LengthRange(1, 9)}
DATASETS = [Fixed(**VARIED), SharedPrefix(**VARIED), MultiTurn(**VARIED)]


@pytest.mark.parametrize("dataset", DATASETS)
def test_the_seed_alone_decides_a_workload(dataset):
    assert dataset.sample(3) == dataset.sample(3) != dataset.sample(4)


def test_a_range_includes_both_of_its_ends():
    requests = Fixed(requests=200, input_tokens=LengthRange(3, 6)).sample(0)
    assert {request.input_tokens for request in requests} == {3, 4, 5, 6}


@pytest.mark.parametrize("dataset", DATASETS)
def test_reusable_tokens_are_the_prefixes_that_the_real_prompts_share(dataset):
    requests = dataset.sample(0)
    prompts = [PromptGenerator(0).token_ids(request.prompt) for request in requests]
    assert list(map(len, prompts)) == [request.input_tokens for request in requests]
    for index, reusable in enumerate(reusable_tokens(requests)):
        shared = [
            sum(takewhile(bool, map(operator.eq, prompts[index], p))) for p in prompts[:index]
        ]
        assert reusable <= max(shared, default=0) <= reusable + 2  # a token may match by chance


def test_each_prefix_is_computed_once():
    requests = SharedPrefix(requests=12, prefixes=3, prefix_tokens=LengthRange(100, 100)).sample(0)
    assert sum(reusable_tokens(requests)) == 9 * 100


def test_a_turn_extends_the_one_before_and_rounds_differ_in_order():
    requests = MultiTurn(conversations=8, turns=3).sample(0)
    for request in requests[8:]:
        before = requests[request.after]
        assert request.prompt[: len(before.prompt)] == before.prompt
        assert request.input_tokens == before.input_tokens + before.output_tokens + 32
    rounds = {tuple(request.prompt[0].key for request in requests[n : n + 8]) for n in (0, 8, 16)}
    assert [len(set(keys)) for keys in rounds] == [8, 8, 8]


def test_in_a_fixed_order_all_other_conversations_come_between_two_turns():
    requests = MultiTurn(conversations=8, turns=3, turn_order="fixed").sample(0)
    assert [request.after for request in requests] == [None] * 8 + list(range(16))


def test_the_order_of_turns_is_a_flag_of_conversations_only():
    parser = argparse.ArgumentParser()
    add_workload_flags(parser)
    arguments = parser.parse_args(["--workload=multi-turn", "--turn-order=fixed"])
    assert dataset_from(arguments) == MultiTurn(turn_order="fixed")
    with pytest.raises(BatonError, match="--turn-order is for --workload multi-turn, not fixed"):
        dataset_from(parser.parse_args(["--turn-order=fixed"]))


def test_long_prompts_have_times_and_streams_have_slots():
    dataset = Mixed(requests=3, long_requests=2, long_rate=0.5)
    workload = dataset.with_long_prompts(closed_loop(dataset.sample(0), 3), 0)
    expected = [("stream", None, 32)] * 3 + [("long", 2, 1500), ("long", 4, 1500)]
    assert [(c.group, c.arrival, c.input_tokens) for c in workload.requests] == expected
    assert workload.concurrency == 3


def test_poisson_gaps_have_the_rate_as_mean_and_spread():
    gaps = [b - a for a, b in pairwise(arrival_times(5000, 20, "poisson", 0))]
    assert statistics.mean(gaps) == pytest.approx(0.05, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(0.05, rel=0.05)


def test_warming_up_leaves_nothing_for_the_workload_in_a_cache():
    workload = closed_loop(Fixed(requests=2).sample(0), 2)
    warm_up = warm_up_for(workload, 3)
    assert reusable_tokens([*warm_up.requests, *workload.requests]) == [0] * 5


def trained_tokenizer(splitter, decoder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoder
    words = [a + b + c for a in "bdfglmst" for b in "aeiou" for c in ("", "n", "rt", "ll")]
    trainer = trainers.BpeTrainer(vocab_size=400, show_progress=False)
    tokenizer.train_from_iterator([" ".join(words)] * 3, trainer)
    return tokenizer


def test_text_comes_back_as_the_same_tokens(tiny_model):
    prompt = [Segment("a", 300), Segment("b", 41)]
    for tokenizer in (
        load_tokenizer(tiny_model),
        trained_tokenizer(pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()),
        trained_tokenizer(pre_tokenizers.Metaspace(), decoders.Metaspace()),
    ):
        generator = PromptGenerator(1, tokenizer)
        assert tokenizer.encode(generator.text(prompt)).ids == generator.token_ids(prompt)


def test_a_completions_text_has_its_length_with_the_start_token(tiny_model):
    tokenizer = load_tokenizer(tiny_model)
    generator, prompt = PromptGenerator(1, tokenizer), [Segment("a", 30)]
    assert generator.completion_text(prompt) == generator.text(prompt)
    tokenizer.post_processor = processors.TemplateProcessing("s $A", special_tokens=[("s", 1)])
    served = tokenizer.encode(generator.completion_text(prompt)).ids
    assert served == [1, *generator.token_ids(prompt)[:29]]
    assert generator.completion_text([Segment("a", 1)])


def test_workloads_load_without_the_load_generator():
    result = run_module("baton.bench.workloads.flags", env={"PYTHONPROFILEIMPORTTIME": 1})
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert {"baton.bench.workloads.synthetic", "baton.bench.workloads.trace"} <= loaded
    assert not loaded & {"aiohttp", "numpy", "torch", "baton.bench.serving.load_generator"}


def test_phases_keep_their_rates_and_fade_into_each_other():
    phases = (
        TrafficPhase(100, 40, LengthRange(900, 900), LengthRange(5, 5)),
        TrafficPhase(100, 20, LengthRange(9, 9), LengthRange(500, 500)),
    )
    requests = Shifting(phase=phases, ramp_seconds=40).sample(0)
    assert [request.arrival for request in requests] == sorted(
        request.arrival for request in requests
    )
    first, second = ([c.arrival for c in requests if c.input_tokens == n] for n in (900, 9))
    assert (len(first), len(second)) == pytest.approx((4000, 2000), rel=0.05)
    assert 80 < min(second) < 90 < 110 < max(first) < 120
    assert sum(time > 100 for time in first) == pytest.approx(40 * 20 / 4, rel=0.2)
