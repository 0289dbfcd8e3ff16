"""Between the contract's sampling records and TensorRT-LLM's."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from baton.contract import Guide, Logprobs, Request
from baton.engines.trtllm.capabilities import is_greedy

_CHOICE_STRIDE = 0x9E3779B97F4A7C15  # choice 1 of seed s must not be choice 0 of seed s + 1
_REGEX_SYNTAX = re.compile(r"[\\^$.|?*+()\[\]{}]")


def sampling_keywords(request: Request, choice: int) -> dict[str, Any]:
    """Keywords of `SamplingParams`. All are explicit, so that no default of the engine applies."""
    sampling, stop_ids = request.sampling, request.stopping.stop_token_ids
    keywords: dict[str, Any] = {
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        # As in OpenAI's API, presence and frequency count the output only.
        "prompt_ignore_length": len(request.prompt) - request.resumed_tokens,
        "logprobs": None if sampling.logprobs is None else max(1, sampling.logprobs),
        "prompt_logprobs": sampling.prompt_logprobs,
        # Any end_id keeps the engine from adding the tokenizer's own stop tokens.
        "end_id": stop_ids[0] if stop_ids else 0,
        "stop_token_ids": list(stop_ids[1:]),
        "ignore_eos": not stop_ids,
        "include_stop_str_in_output": True,
        "detokenize": False,
    }
    if is_greedy(sampling):
        return keywords | {"temperature": 0.0, "top_k": 1, "top_p": 1.0, "min_p": 0.0}
    if sampling.seed is not None:  # the sampler keeps seeds in a signed 64-bit tensor
        keywords["seed"] = (sampling.seed + choice * _CHOICE_STRIDE) % 2**63
    return keywords | {
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
    }


def guide_keywords(guide: Guide) -> dict[str, Any]:
    """Keywords of `GuidedDecodingParams`. Raises `ValueError` for a malformed guide."""
    if guide.kind == "regex" or guide.kind == "grammar":
        if not guide.source:  # the engine takes an empty guide for none
            raise ValueError(f"the {guide.kind} guide is empty")
        return {guide.kind: guide.source}
    try:
        value = json.loads(guide.source)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the {guide.kind} guide is not valid JSON: {error}") from None
    if guide.kind != "choice":
        return {guide.kind: guide.source}
    if not (isinstance(value, list) and value and all(isinstance(text, str) for text in value)):
        raise ValueError("the choice guide must be a list of at least 1 string")
    # re.escape would also escape spaces and the like, which other regex dialects refuse.
    return {"regex": "(" + "|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", text) for text in value) + ")"}


def to_logprobs(token_id: int, entry: Mapping[int, Any], alternatives: int) -> Logprobs:
    """`entry` maps the likeliest tokens, and perhaps the sampled one, to their `Logprob`."""
    ranked = sorted(((token, item.logprob) for token, item in entry.items()), key=lambda p: -p[1])
    # A greedy token is missing only when it ties with the listed best.
    chosen = entry[token_id].logprob if token_id in entry else ranked[0][1]
    return Logprobs(chosen, tuple(pair for pair in ranked[:alternatives] if pair[1] > -math.inf))


def to_prompt_logprobs(
    prompt: Sequence[int], entries: Sequence[Mapping[int, Any]], alternatives: int
) -> tuple[Logprobs, ...]:
    """Entry i is for token i + 1. Raises `ValueError` unless every token has its own."""
    targets = prompt[1:]
    pairs = list(zip(targets, entries, strict=False))
    if len(pairs) < len(targets) or not all(token_id in entry for token_id, entry in pairs):
        raise ValueError(f"TensorRT-LLM scored {len(pairs)} of {len(targets)} tokens, or others")
    return tuple(
        replace(to_logprobs(token_id, entry, alternatives), rank=entry[token_id].rank)
        for token_id, entry in pairs
    )
