from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from baton import LLM, BatonError
from baton.settings import engine_choice
from tests.support.graphs import LETTERS
from tests.support.trtllm import CURRENT, fake_package

CONTEXT = 96


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, device="cpu", max_seq_len=CONTEXT) as llm:
        yield llm


def whole(sample):
    return sample.prompt_token_ids + sample.token_ids


def test_scores_are_the_sampled_logprobs_bit_for_bit(llm):
    prompts = ["Hello", [5, 6, 7], "x" * 40] * 7
    options = {"temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.2, "max_tokens": 6}
    groups = llm.sample(prompts, n=3, **options)
    assert [len(group) for group in groups] == [3] * len(prompts)
    assert [group[2].prompt_token_ids for group in groups[1::3]] == [[5, 6, 7]] * 7
    samples = [sample for group in groups for sample in group]
    for sample, scores in zip(samples, llm.score(map(whole, samples)), strict=True):
        assert scores[len(sample.prompt_token_ids) - 1 :] == sample.logprobs
        assert len(sample.logprobs) == len(sample.token_ids) and sample.top_logprobs is None


def test_a_whole_context_is_scored_as_transformers_scores_it(llm, tiny_model):
    (sample,) = llm.sample("a" * (CONTEXT - 5), max_length=None, ignore_eos=True, seed=1)
    token_ids = torch.tensor([whole(sample)])
    assert token_ids.shape == (1, CONTEXT) and sample.finish_reason == "length"
    (scores,) = llm.score(token_ids)
    assert scores[-5:] == sample.logprobs
    logits = AutoModelForCausalLM.from_pretrained(tiny_model)(token_ids).logits[0, :-1]
    expected = logits.log_softmax(1).gather(1, token_ids.T[1:])[:, 0]
    assert scores == pytest.approx(expected.tolist(), abs=1e-3)


def test_sequences_may_come_in_other_forms(llm):
    (scores,) = llm.score([[5, 6, 7]])
    forms = [np.array([5, 6, 7]), torch.tensor([5, 6, 7]), range(5, 8), [*torch.arange(5, 8)]]
    assert llm.score([*forms, [5]]) == [scores] * 4 + [[]] and len(scores) == 2
    assert llm.score([]) == llm.sample([]) == []


def test_a_seeded_sample_has_the_text_of_generate_and_its_alternatives(llm):
    options = {"max_length": 8, "seed": 3} | LETTERS
    first, second = llm.sample("Hello", 2, 4, **options)
    assert first.text == llm.generate("Hello", **options) != second.text
    assert [len(top) for top in first.top_logprobs] == [4] * 8
    (greedy,) = llm.sample("Hello", logprobs=1, max_tokens=3, temperature=0)
    chosen = zip(greedy.token_ids, greedy.logprobs, strict=True)
    assert greedy.top_logprobs == [dict([pair]) for pair in chosen]


def test_each_choice_stops_on_its_own(llm):
    options = {"n": 12, "max_tokens": 10, "seed": 1, "temperature": 2} | LETTERS
    free = llm.sample("Hello", **options)
    letter, token_id = free[0].text[3], free[0].token_ids[3]
    by_text = llm.sample("Hello", stop=letter, **options)
    assert by_text == llm.sample("Hello", stop_token_ids=[token_id], **options)
    assert {sample.finish_reason for sample in by_text} == {"stop", "length"}
    for stopped, unstopped in zip(by_text, free, strict=True):
        text, found, _ = unstopped.text.partition(letter)
        assert (stopped.text, stopped.finish_reason) == (text, "stop" if found else "length")
        assert stopped.token_ids == unstopped.token_ids[: len(text + found)]
        assert stopped.logprobs == unstopped.logprobs[: len(text + found)]


def test_more_samples_than_a_request_holds_do_not_repeat(llm):
    samples = llm.sample("a", 131, max_tokens=3, temperature=2, seed=1)
    assert len(samples) == 131 and samples[128:] != samples[:3]
    assert samples[:3] == llm.sample("a", 3, max_tokens=3, temperature=2, seed=1)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm: llm.sample("a", 0), "n is 0"),
        (lambda llm: llm.sample("a", 1.5), "n is 1.5"),
        (lambda llm: llm.sample("a", logprobs=21, max_tokens=1), "logprobs is 21"),
        (lambda llm: llm.sample(["a", ""], max_tokens=1), "at index 1: the prompt has 0 tokens"),
        (lambda llm: llm.score([[5], [5, -100]]), "at index 1: .* id -100 at position 1"),
        (lambda llm: llm.score([[5] * (CONTEXT - 1) + [10**6]]), "token id 1000000"),
        (lambda llm: llm.score([[5] * (CONTEXT + 1)]), "97 tokens; it must have 1 to 96"),
        (lambda llm: llm.score([[]]), "0 tokens"),
        (lambda llm: llm.score([5, 6]), "a list of sequences of token ids"),
        (lambda llm: llm.score(["text"]), "sequences of token ids"),
        (lambda llm: llm.score(torch.ones(1, 3)), "Expected `int`, got `float`"),
    ],
)
def test_bad_input_is_named(llm, call, words):
    with pytest.raises(BatonError, match=words):
        call(llm)


def test_tensorrt_llm_samples_and_scores_but_takes_no_weights(tiny_model):
    found = engine_choice.Installation(version=CURRENT, gpus=1)
    with (
        fake_package(CURRENT),
        mock.patch.object(engine_choice, "probe", return_value=found),
        LLM(tiny_model) as llm,
    ):
        samples = llm.sample("Hello", 2, max_tokens=4, seed=1, ignore_eos=True)
        for sample, scores in zip(samples, llm.score(map(whole, samples)), strict=True):
            assert len(sample.logprobs) == 4
            assert scores[-4:] == pytest.approx(sample.logprobs, abs=1e-4)
        with pytest.raises(BatonError, match=r"^update_weights: .* not TensorRT-LLM"):
            llm.update_weights(tiny_model)
