"""The model, which is a hash of the context, and a sampler with the real one's gaps."""

import functools
import hashlib
import inspect
import json
from collections import Counter

import numpy as np

from ..executor.result import Logprob
from .checkpoint import model_file
from .release import LEGACY

FATAL_PROMPT = [13] * 13  # lets a test kill an engine in another process


def extend_cache(cache, token_ids):
    """What stands for KV cache: any wrong or missing token changes every later logit."""
    for token_id in token_ids:
        cache = hashlib.blake2b(cache + token_id.to_bytes(4), digest_size=8).digest()
    return cache


class Sampler:
    def __init__(self, args, vocab_size):
        self._args = args
        self._vocab_size = vocab_size
        self._complete = not LEGACY or args.sampler_type == "TRTLLMSampler"
        self._shared_stream = np.random.default_rng()
        self.has_compiled = False  # the first draw compiles kernels, within its step

    def stream_for(self, params):
        """A seed's stream starts with the request's first draw on this engine."""
        if params.seed is None or not self._complete:
            return self._shared_stream
        if not 0 <= params.seed < 2**63:
            raise OverflowError("the seed does not fit the sampler's int64 tensor")
        return np.random.default_rng(params.seed)

    def sample(self, sequence):
        params = sequence.params
        logits = self._logits(sequence.cache)
        self._run_processors(sequence, logits)
        if params.guided_decoding and self._args.guided_decoding_backend:
            self._apply_guide(sequence, logits)
        assert logits.max() > -np.inf and sequence.prompt != FATAL_PROMPT, "device-side assert"
        logprobs = logits - np.logaddexp.reduce(logits)
        if len(sequence.output) < (params.min_tokens or 0):
            logits[params.end_id] = -np.inf  # but none of stop_token_ids
        if self._complete:
            _penalize(sequence, logits)
        token_id = int(logits.argmax()) if params._greedy_decoding else self._draw(sequence, logits)
        return token_id, _entry(token_id, logprobs, params.logprobs)

    def prompt_logprobs(self, sequence):
        """One for each computed position, paired from the start with the tokens after the first.

        So a prefix that was found in the cache shifts them all.
        """
        if sequence.params.prompt_logprobs is None or not sequence.output:
            return None
        prompt, cached, entries = sequence.prompt, sequence.cached_tokens, []
        cache = extend_cache(sequence.images, prompt[:cached])
        for read, target in zip(prompt[cached:], prompt[1:] + sequence.output[:1], strict=False):
            cache = extend_cache(cache, [read])
            logits = self._logits(cache)
            logprobs = logits - np.logaddexp.reduce(logits)
            entries.append(_entry(target, logprobs, sequence.params.prompt_logprobs))
        return entries

    def _logits(self, cache):
        model = np.random.default_rng(int.from_bytes(cache))
        return 3 * model.standard_normal(self._vocab_size, dtype=np.float32)

    def _run_processors(self, sequence, logits):
        if not sequence.processors:
            return
        import torch

        context = sequence.prompt + sequence.output
        if not self._args.disable_overlap_scheduler and sequence.steps:
            context = context[:-1]  # the last token is still on the device
        for processor in sequence.processors:
            assert 4 <= len(inspect.signature(processor).parameters) <= 5
            processor(0, torch.from_numpy(logits).view(1, 1, -1), [context], None, None)

    def _apply_guide(self, sequence, logits):
        """Only a regex constrains anything here. Other guides are merely checked."""
        import regex

        guide = sequence.params.guided_decoding
        try:
            if not isinstance(json.loads(guide.json or guide.structural_tag or "{}"), dict):
                raise ValueError("a schema must be an object")
            pattern = guide.regex and regex.compile(guide.regex)
        except (ValueError, regex.error) as error:
            raise GuideError(f"Guided decoding error: {error}") from None
        if pattern:
            pieces = _pieces(self._args.model)
            text = "".join(pieces[token_id] for token_id in sequence.output)
            allowed = [bool(p and pattern.fullmatch(text + p, partial=True)) for p in pieces]
            allowed[sequence.params.end_id] = bool(pattern.fullmatch(text))
            logits[~np.array(allowed)] = -np.inf

    def _draw(self, sequence, logits):
        self.has_compiled = True
        params = sequence.params
        order = np.argsort(-logits)[: params.top_k or None]
        weights = np.exp((logits[order] - logits.max()) / (params.temperature or 1))
        if self._complete:
            weights[weights < (params.min_p or 0)] = 0
        totals = np.cumsum(weights, dtype=np.float64)
        totals = totals[: np.searchsorted(totals, (params.top_p or 1) * totals[-1]) + 1]
        return int(order[np.searchsorted(totals, sequence.stream.random() * totals[-1])])


class GuideError(Exception):
    pass


def _penalize(sequence, logits):
    params, context = sequence.params, sequence.prompt + sequence.output
    logits[params.bad_token_ids or []] = -np.inf
    if (penalty := params.repetition_penalty or 1) != 1:
        seen = list(set(context))
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    presence, frequency = params.presence_penalty or 0, params.frequency_penalty or 0
    if presence or frequency:
        ignored = min(params.prompt_ignore_length or 0, len(sequence.prompt))
        for token_id, count in Counter(context[ignored:]).items():
            logits[token_id] -= presence + frequency * count


def _entry(token_id, logprobs, alternatives):
    if alternatives is None or (LEGACY and alternatives == 0):
        return None
    order = np.argsort(-logprobs).tolist()
    listed = order[:alternatives] if LEGACY else [token_id, *order[:alternatives]]
    return {each: Logprob(float(logprobs[each]), order.index(each) + 1) for each in listed}


@functools.cache
def _pieces(model):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model_file(model, "tokenizer.json")))
    return [tokenizer.decode([token_id]) for token_id in range(tokenizer.get_vocab_size())]
