from ._fake.release import LEGACY, record

_GUIDES = ("json", "regex", "grammar", "json_object", "structural_tag")


def _greedy(self):
    unset = self.temperature is None and self.top_p is None and self.top_k is None
    return unset or self.temperature == 0 or self.top_k == 1 or self.top_p == 0


def _validate(self):
    self.pad_id = self.end_id if self.pad_id is None else self.pad_id
    self.best_of = self.best_of or self.n
    guide = self.guided_decoding
    for wrong, message in (
        (not 0 <= (self.top_p or 0) <= 1, "require 0 <= top_p <= 1"),
        ((self.top_k or 0) < 0, "require top_k >= 0"),
        ((self.temperature or 0) < 0, "require temperature >= 0"),
        (not LEGACY and (self.logprobs or 0) > 100, "logprobs must be at most 100"),
        (self.best_of < self.n, "best_of cannot be less than n"),
        (self.best_of > 1 and _greedy(self), "Greedy decoding does not allow multiple returns"),
        (guide and sum(bool(getattr(guide, g)) for g in _GUIDES) > 1, "Only one guide can be used"),
    ):
        if wrong:
            raise ValueError(message)


GuidedDecodingParams = record("GuidedDecodingParams")
SamplingParams = record(
    "SamplingParams", __post_init__=_validate, _greedy_decoding=property(_greedy)
)
