"""Unsplit requests: options, refusals, errors."""

import asyncio
import json

import pytest
from tokenizers import Tokenizer

from baton.contract import Guide, assemble
from tests.support.trtllm import CURRENT, LEGACY

PROCESSORS = """
def counting(info):
    def count(prompt_ids, output_ids, logits):
        if len(prompt_ids) == 3:
            raise ZeroDivisionError("three")
        logits[(output_ids[-1] if output_ids else prompt_ids[-1]) + 1 + info.choice] += 1000
    return None if info.sampling.top_k == 7 else count
"""


@pytest.fixture
def counting(tmp_path, monkeypatch):
    (tmp_path / "counting_processors.py").write_text(PROCESSORS)
    monkeypatch.syspath_prepend(tmp_path)
    return "--logits-processor=counting_processors:counting"


async def test_steps_of_any_size_give_the_same_deltas(start):
    long = {"max_tokens": 50}  # beyond the engine's default of 32
    tokens = await (await start()).tokens(stopping=long)
    assert len(tokens) == 50
    assert await (await start(stream_interval=4)).tokens(stopping=long) == tokens


@pytest.mark.parametrize("max_tokens", [4, 12])
@pytest.mark.parametrize("others", [(), (0, 1)])
async def test_a_stop_token_ends_the_answer_and_is_part_of_it(start, others, max_tokens):
    adapter = await start()
    tokens = await adapter.tokens()
    stopping = {"stop_token_ids": (*others, tokens[3]), "max_tokens": max_tokens}
    response = await adapter.answer(stopping=stopping, logprobs=0)
    assert (response.choices[0].token_ids, response.reason) == (tokens[:4], "stop")
    assert len(response.choices[0].logprobs) == 4


@pytest.mark.parametrize("token", [0, 2])
async def test_without_stop_tokens_nothing_stops(start, token):
    assert await (await start()).tokens(allowed_token_ids=(token,)) == (token,) * 12


async def test_min_tokens_holds_back_every_stop_token(start):
    adapter = await start(disable_overlap_scheduler=True)
    stops = tuple(range(1, 259))
    tokens = await adapter.tokens(stopping={"stop_token_ids": stops, "min_tokens": 5})
    assert tokens[:5] == (0,) * 5 and len(tokens) == 6


async def test_a_bias_steers_its_own_request_within_masks_and_guides(start):
    adapter = await start(guided_decoding_backend="llguidance")
    plain, bias = await adapter.tokens(), ((70, 100.0), (68, 50.0))  # d and b
    assert await asyncio.gather(
        adapter.tokens(logit_bias=bias),
        adapter.tokens(logit_bias=bias, allowed_token_ids=(67, 68, 69)),
        adapter.tokens(logit_bias=bias, guide=Guide("regex", "[a-c]+")),
        adapter.tokens(),
    ) == [(70,) * 12, (68,) * 12, (68,) * 12, plain]
    assert plain[0] not in await adapter.tokens(logit_bias=((plain[0], -100.0),))


async def test_banned_words(start):
    adapter = await start(disable_overlap_scheduler=True)
    tokens = await adapter.tokens()
    assert tokens[0] not in await adapter.tokens(banned_sequences=(tokens[:1],))
    avoiding = await adapter.tokens(banned_sequences=(tokens[2:5],))
    assert avoiding[:4] == tokens[:4] and avoiding[4] != tokens[4]


async def test_the_default_temperature_samples(start):
    adapter = await start()
    assert await adapter.tokens(temperature=1) != await adapter.tokens()


@pytest.mark.parametrize("release", [CURRENT])
async def test_choices_have_their_own_repeatable_streams(start):
    adapter = await start()
    first, second = [await adapter.answer(n=3, temperature=1, seed=-5) for _ in range(2)]
    assert first.choices == second.choices
    assert len({choice.token_ids for choice in first.choices}) == 3
    greedy = await adapter.answer(n=2)
    assert greedy.choices[0].token_ids == greedy.choices[1].token_ids
    assert sum(adapter.client.load.prompt_tokens.values()) == 3 * 40


@pytest.mark.parametrize("release", [CURRENT])
async def test_presence_penalty_counts_the_output_only(start):
    adapter = await start()
    prompts = [(*range(130 + shift), 5) for shift in range(8)]
    plain = [await adapter.tokens(prompt) for prompt in prompts]
    penalized = [await adapter.tokens(prompt, presence_penalty=2) for prompt in prompts]
    assert [tokens[0] for tokens in penalized] == [tokens[0] for tokens in plain]
    long = {"max_tokens": 200}
    assert await adapter.tokens(stopping=long, presence_penalty=2) != await adapter.tokens(
        stopping=long
    )


@pytest.mark.parametrize("release", [CURRENT])
@pytest.mark.parametrize("alternatives", [0, 2])
async def test_logprobs_list_only_the_likeliest(start, alternatives):
    response = await (await start()).answer(temperature=5, seed=1, logprobs=alternatives)
    choice = response.choices[0]
    assert [len(entry.top) for entry in choice.logprobs] == [alternatives] * 12
    for entry in choice.logprobs if alternatives else ():
        assert entry.top[0][1] > entry.top[1][1] and entry.top[0][1] >= entry.chosen
    assert not alternatives or any(entry.chosen < entry.top[1][1] for entry in choice.logprobs)


@pytest.mark.parametrize("release", [LEGACY])
@pytest.mark.parametrize(
    "option",
    ["seed", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logprobs"],
)
async def test_what_the_older_sampler_would_ignore_is_refused(start, option):
    sampling = {"temperature": 1, option: 1 if option in ("seed", "logprobs") else 0.5}
    failure = (await (await start()).answer(**sampling)).failure
    assert failure.kind == "invalid_request" and option in failure.message
    served = await (await start(sampler_type="TRTLLMSampler")).answer(**sampling)
    assert (served.failure is None) == (option != "logprobs")


@pytest.mark.parametrize("release", [LEGACY, "1.3.0rc29"])
async def test_each_release_gets_speculation_in_the_form_that_it_takes(start):
    adapter = await start(speculative_config={"decoding_type": "NGram", "max_draft_len": 4})
    assert (await adapter.answer()).failure is None


_LLGUIDANCE = {"guided_decoding_backend": "llguidance"}
_DRAFTS = {"speculative_config": {"decoding_type": "MTP"}}


@pytest.mark.parametrize(
    ("engine_args", "options", "cause"),
    [
        ({}, {"guide": Guide("regex", "a+")}, "--guided-decoding-backend"),
        ({}, {"banned_sequences": ((4, 5),)}, "disable_overlap_scheduler"),
        ({}, {"request": {"dp_rank": 1}}, "dp_rank is 1"),
        ({}, {"allowed_token_ids": (4,), "banned_sequences": ((4,),)}, "no token to sample"),
        (_LLGUIDANCE, {"guide": Guide("regex", "a"), "allowed_token_ids": (4,)}, "combined"),
        (_DRAFTS, {"allowed_token_ids": (4,)}, "allowed_token_ids"),
        (_DRAFTS, {"logit_bias": ((4, 1.0),)}, "logit_bias"),
        (_LLGUIDANCE, {"guide": Guide("structural_tag", "{}")}, "xgrammar"),
        (_LLGUIDANCE, {"guide": Guide("regex", "(")}, "Guided decoding error"),
        (_LLGUIDANCE, {"guide": Guide("regex", "")}, "empty"),
        (_LLGUIDANCE, {"guide": Guide("json", "{")}, "not valid JSON"),
        (_LLGUIDANCE, {"guide": Guide("choice", "[]")}, "at least 1 string"),
    ],
)
async def test_a_refusal_names_its_cause_and_ends_one_request(start, engine_args, options, cause):
    adapter = await start(**engine_args)
    bystander = adapter.submit(stopping={"max_tokens": 40})
    failure = (await adapter.answer(**options)).failure
    assert failure.kind == "invalid_request" and cause in failure.message
    assert (await asyncio.wait_for(assemble(bystander), 10)).reason == "length"


async def test_guides_reach_the_engine(start, tiny_model):
    adapter = await start(guided_decoding_backend="xgrammar")
    for kind in ("json", "grammar", "structural_tag"):
        await adapter.tokens(guide=Guide(kind, '{"a": 1}'))
        assert (
            getattr(adapter.fake.calls[-1]["sampling_params"].guided_decoding, kind) == '{"a": 1}'
        )
    choice = Guide("choice", json.dumps(["a.b (c)|[d]\\"]))
    tokens = await adapter.tokens(stopping={"stop_token_ids": (2,), "max_tokens": 20}, guide=choice)
    assert Tokenizer.from_file(f"{tiny_model}/tokenizer.json").decode(tokens) == "a.b (c)|[d]\\"


async def test_logits_processors_see_the_whole_output_of_their_choice(start, counting):
    adapter = await start("aggregated", counting)
    response = await adapter.answer(n=2)
    assert response.choices[0].token_ids == tuple(range(50, 62))
    assert response.choices[1].token_ids == tuple(range(51, 75, 2))
    assert await adapter.tokens(top_k=7) == await (await start()).tokens()


async def test_a_failing_processor_ends_only_its_request(start, counting):
    adapter = await start("aggregated", counting)
    failed, served = await asyncio.gather(adapter.answer((4, 5, 6)), adapter.tokens())
    assert failed.choices == () and "ZeroDivisionError: three" in failed.failure.message
    assert served == tuple(range(50, 62))
    await adapter.until_idle()


async def test_an_abort_stops_every_choice_in_the_engine(start):
    adapter = await start()
    stream = adapter.submit(stopping={"max_tokens": 2000}, n=2)
    await asyncio.wait_for(anext(stream), 10)
    sequences = list(adapter.fake.sequences)
    stream.abort()
    assert (await assemble(stream)).reason == "cancelled"
    await adapter.until_idle()
    assert [sequence.aborted for sequence in sequences] == [True, True]
    assert not any(adapter.client.load.requests.values())


async def test_a_fatal_error_ends_the_engine_and_its_requests(start):
    adapter = await start()
    stream = adapter.submit(stopping={"max_tokens": 2000})
    await asyncio.wait_for(anext(stream), 10)
    adapter.fake.kill("CUDA error")
    failure = (await asyncio.wait_for(assemble(stream), 10)).failure
    assert failure.kind == "engine_dead" and "CUDA error" in failure.message


@pytest.mark.parametrize("release", [CURRENT])
async def test_an_idle_engine_that_dies_is_noticed(start):
    adapter = await start()
    adapter.fake.kill("rank 3 exited")
    assert "rank 3 exited" in await asyncio.wait_for(adapter.client.wait_ended(), 10)
