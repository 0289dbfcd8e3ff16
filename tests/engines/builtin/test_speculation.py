"""What is drafted, how much of it a step takes, and that no answer changes."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from baton.contract import Failure, Guide, Sampling
from baton.engines.builtin.core import NgramDrafter, SampledToken, SequenceGroup, Speculator
from baton.engines.builtin.core.speculation import count_accepted
from tests.support import exactness
from tests.support.engines import BuiltinKit, answer, request, running, until_idle

PASSAGE = list(range(100, 160))


def sequence_of(prompt, output=(), max_tokens=100):
    group = SequenceGroup(request(prompt, max_tokens), max_tokens)
    (sequence,) = group.sequences
    for token_id in output:
        group.append(sequence, token_id, None)
    return sequence


def speculator(overlaps=False, fixed_rows=12):
    return Speculator(NgramDrafter(), 8, 128, fixed_rows, overlaps)


class TestDrafter:
    @pytest.mark.parametrize(
        ("token_ids", "expected"),
        [
            ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
            ([1, 2, 3, 4, 0, 2, 3, 5, 1, 2, 3], [4, 0, 2]),
            ([1, 2, 3, 1, 2, 4, 9, 1, 2], [4, 9, 1]),
            ([7, 8, 7, 8], [7, 8, 7]),
            ([1, 2, 3, 2], []),
            ([1], []),
            ([0xD800, 2**21, 5, 0xD800, 2**21], [5, 0xD800, 2**21]),
        ],
        ids=["copy", "longest", "latest", "loop", "one-token", "short", "large-ids"],
    )
    def test_it_proposes_what_followed_the_best_match(self, token_ids, expected):
        assert NgramDrafter().propose(sequence_of(token_ids), 3).token_ids == expected

    def test_it_finds_its_place_again_after_an_edit(self):
        drafter, sequence, drafts = NgramDrafter(), sequence_of(PASSAGE), []
        for token_id in [*PASSAGE[:9], 1, *PASSAGE[10:12]]:
            sequence.token_ids.append(token_id)
            drafts.append(drafter.propose(sequence, 1).token_ids)
        assert drafts[-4:] == [[109], [], [], [112]]

    def test_its_hopes_rise_with_a_match_and_fall_with_its_misses(self):
        def chance(output):
            drafter, sequence = NgramDrafter(), sequence_of(PASSAGE)
            for token_id in output:
                sequence.token_ids.append(token_id)
                draft = drafter.propose(sequence, 1)
            return draft.chances[0]

        misses = [150, 151, 140, 141, 130, 131, 120, 121]
        assert chance(PASSAGE[:20]) > chance(PASSAGE[:2]) > chance(misses + PASSAGE[:2])


class TestPlan:
    def test_a_copy_gets_all_that_the_limits_allow(self):
        copying, ending = (sequence_of(PASSAGE, PASSAGE[:30], limit) for limit in (100, 33))
        assert speculator().plan([copying, ending], 99) == {
            copying: PASSAGE[30:38],
            ending: PASSAGE[30:32],
        }
        assert speculator().plan([copying], 3) == {copying: PASSAGE[30:33]}

    def test_less_is_drafted_as_the_batch_fills(self):
        def drafted(num_streams):
            streams = [sequence_of(PASSAGE, PASSAGE[:6]) for _ in range(num_streams)]
            return len(speculator().plan(streams, 512).get(streams[0], ()))

        assert drafted(1) > drafted(8) > drafted(64) == 0

    def test_a_few_drafts_do_not_cost_a_batch_its_overlap(self):
        def plan(overlaps):
            streams = [sequence_of(PASSAGE, [1]) for _ in range(40)]
            streams.append(sequence_of(PASSAGE, PASSAGE[:30]))
            return speculator(overlaps, fixed_rows=200).plan(streams, 512)

        assert plan(overlaps=False) and not plan(overlaps=True)

    def test_a_large_batch_with_no_drafts_is_searched_only_now_and_then(self):
        planner, streams = speculator(fixed_rows=200), [sequence_of(PASSAGE, [1])] * 12
        assert planner.plan(streams, 512) == {}
        copying = [sequence_of(PASSAGE, PASSAGE[:30])]
        assert [bool(planner.plan(copying, 512)) for _ in range(5)] == [False] * 3 + [True] * 2

    def test_a_users_processor_sees_no_draft(self):
        sequence = sequence_of(PASSAGE, PASSAGE[:30])
        sequence.processors = (print,)
        assert speculator().plan([sequence], 99) == {}


def test_a_row_that_fails_is_left_for_its_own_step():
    sampled = [SampledToken(1), SampledToken(2), SampledToken(0, failure=Failure("internal", ""))]
    assert count_accepted([1, 2], sampled) == 1


FEW = {"allowed_token_ids": (5, 6, 7), "logprobs": 2, "seed": 1}
DIGITS = Guide("regex", r"(ab{1,3}c,){9}")
FEATURES = {
    "hot": (Sampling(temperature=1.5, top_p=0.9, **FEW), {}),
    "penalties": (Sampling(repetition_penalty=1.3, frequency_penalty=0.1, **FEW), {}),
    "biased": (Sampling(logit_bias=((5, 1.5), (7, -0.5)), **FEW), {}),
    "banned": (Sampling(banned_sequences=((5, 6, 5), (7, 7)), **FEW), {}),
    "stop": (Sampling(n=4, **FEW), {"stop": [7], "min_tokens": 25}),
    "guide": (Sampling(guide=DIGITS, n=2, logprobs=1, seed=1), {"stop": [2]}),
}


@pytest.fixture(scope="module")
def answers(tiny_model):
    """By the number of drafts, each feature's answers and how many drafts they accepted."""

    async def run(speculative_tokens):
        results = {}
        kit = BuiltinKit(tiny_model, speculative_tokens=speculative_tokens, block_size=4)
        async with running(kit.spec()) as engine:
            for name, (sampling, stopping) in FEATURES.items():
                before, bits = engine.load.speculative_tokens.get("accepted", 0), []
                for seed in range(3):
                    prompt = random.Random(seed).choices((5, 6, 7), k=20)
                    asked = request(prompt, 60, replace(sampling, seed=seed), **stopping)
                    response = await answer(engine, asked)
                    bits.append((exactness.bits(response), response.reason))
                await until_idle(engine)
                load = engine.load
                results[name] = bits, load.speculative_tokens.get("accepted", 0) - before
            return results, load

    return {count: asyncio.run(run(count)) for count in (0, 5)}


@pytest.mark.parametrize("name", FEATURES)
def test_no_answer_changes(answers, name):
    (expected, _), (actual, num_accepted) = answers[0][0][name], answers[5][0][name]
    assert actual == expected and num_accepted > 5


def test_the_same_tokens_are_counted_and_cached(answers):
    plain, drafting = answers[0][1], answers[5][1]
    assert plain.speculative_tokens == {} and drafting.speculative_tokens["rejected"] > 0
    assert drafting.generated_tokens == plain.generated_tokens
    assert drafting.blocks["cached"] >= plain.blocks["cached"]
