"""Compares the answers of two passes, with `==`. Pure."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import msgspec

from baton.bench.verify.answers import Answer

Verdict = Literal["same", "failed", "other text", "no logprobs", "other logprobs"]


class Difference(msgspec.Struct, frozen=True):
    index: int  # of the request
    verdict: Verdict
    first_token: int | None  # the first whose logprob differs, from 0


class Comparison(msgspec.Struct, frozen=True):
    requests: int
    same_text: int
    same_logprobs: int  # with the same text as well
    differences: list[Difference]  # one for each request that `same_logprobs` leaves out

    @property
    def agrees(self) -> bool:
        return self.same_logprobs == self.requests > 0


def compare(reference: Sequence[Answer], answers: Sequence[Answer]) -> Comparison:
    """A request that failed, or got no logprobs, in either pass never counts as agreement."""
    differences = [
        Difference(index, verdict, _first_other_logprob(*pair))
        for index, pair in enumerate(zip(reference, answers, strict=True))
        if (verdict := _verdict(*pair)) != "same"
    ]
    counts = Counter(difference.verdict for difference in differences)
    same_text = len(answers) - counts["failed"] - counts["other text"]
    return Comparison(len(answers), same_text, len(answers) - len(differences), differences)


def _verdict(first: Answer, second: Answer) -> Verdict:
    if first.error is not None or second.error is not None:
        return "failed"
    if first.text != second.text:
        return "other text"
    if not (first.logprobs and second.logprobs):
        return "no logprobs"
    return "same" if first.logprobs == second.logprobs else "other logprobs"


def _first_other_logprob(first: Answer, second: Answer) -> int | None:
    if not (first.logprobs and second.logprobs) or first.logprobs == second.logprobs:
        return None
    pairs = list(zip(first.logprobs, second.logprobs, strict=False))
    return next((token for token, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
