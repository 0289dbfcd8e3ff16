"""Filters against those of `transformers`, and draws against their distributions."""

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from baton.contract import Sampling
from baton.engines.builtin.sampling.noise import noise_key
from baton.engines.builtin.sampling.sampler import filtered_scores, is_greedy, sample

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SETTINGS = [
    Sampling(),
    Sampling(temperature=0.5),
    Sampling(temperature=2.0, top_k=5),
    Sampling(top_p=0.7),
    Sampling(min_p=0.2),
    Sampling(temperature=1.5, top_k=12, top_p=0.8, min_p=0.05),
    Sampling(top_k=10**6),
]
DRAWS = 4000


def random_logits(rows, vocab_size):
    return torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0))


def reference_scores(logits, sampling):
    warpers = [TemperatureLogitsWarper(sampling.temperature)]
    warpers += [TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
    warpers += [TopPLogitsWarper(sampling.top_p), MinPLogitsWarper(sampling.min_p)]
    scores = logits[None]
    for warper in warpers:
        scores = warper(None, scores)
    return scores[0]


def test_each_row_is_filtered_by_its_own_settings():
    settings = SETTINGS * 5
    logits = random_logits(len(settings), 500) * 3
    expected = torch.stack(list(map(reference_scores, logits, settings)))
    torch.testing.assert_close(filtered_scores(logits.to(DEVICE), settings).cpu(), expected)


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_draws_follow_their_distributions(varied):
    logits, settings = random_logits(1, 24), SETTINGS * DRAWS
    fixed = {"seed": 1, "choice": 0, "position": 0}
    keys = [noise_key(**fixed | {varied: row}) for row in range(len(settings))]
    drawn = sample(logits.repeat(len(settings), 1).to(DEVICE), settings, keys).cpu()
    for sampling, token_ids in zip(SETTINGS, drawn.view(DRAWS, -1).T, strict=True):
        shares = reference_scores(logits[0], sampling).double().softmax(0)
        counts = token_ids.bincount(minlength=24)
        assert not counts[shares == 0].any()
        assert chisquare(counts[shares > 0], shares[shares > 0] * DRAWS).pvalue > 1e-3, sampling


def test_a_draw_does_not_depend_on_its_batch():
    logits = random_logits(len(SETTINGS) + 1, 5000).to(DEVICE)
    settings = [Sampling(temperature=0), *SETTINGS]
    keys = [None] + [noise_key(-row, 0, 9) for row in range(len(SETTINGS))]
    alone = [
        sample(row[None], [each], [key]).item()
        for row, each, key in zip(logits, settings, keys, strict=True)
    ]
    assert sample(logits, settings, keys).tolist() == alone
    assert alone[0] == logits[0].argmax()


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}]
)
def test_settings_that_leave_one_token_are_greedy(options):
    assert is_greedy(Sampling(**options))
    assert not is_greedy(Sampling())
