"""The checks that a request passes before it is sent to any engine."""

import math
from collections.abc import Iterator
from itertools import chain

from msgspec.structs import replace

from baton.contract.messages import EngineInfo, EngineRole, Request, Sampling

LANGUAGE_ROLES: tuple[EngineRole, ...] = ("aggregated", "prefill", "decode")

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_LOGIT_BIAS = 100  # either way
MAX_PROMPT_LOGPROBS = 2**18  # values in one request, which must fit into one of Dynamo's messages
# An engine walks these at every step, or compiles them, while other requests share it.
MAX_LISTED_TOKENS = 4096
MAX_GUIDE_CHARACTERS = 2**17
MAX_REGEX_CHARACTERS = 2**13
MAX_IMAGE_BYTES = 60 * 2**20  # of a request's files together, which must fit into one frame

_SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "seed": (-(2**63), 2**64 - 1),
    "n": (1, MAX_CHOICES),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (1e-6, 100),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}


def refusal(request: Request, info: EngineInfo) -> str | None:
    """Why this engine cannot take the request, in words for the client; None if it can."""
    if problem := next(chain(_phase_problems(request, info), _image_problems(request, info)), None):
        return problem
    if request.phase == "encode":  # the next phase checks the rest
        return None
    problems = chain(
        _length_problems(request, info),
        _sampling_problems(request.sampling),
        _priority_problems(request),
        _prompt_logprobs_problems(request, info),
        _size_problems(request, info.vocab_size),
        _token_problems(request, info.vocab_size),
        _bias_problems(request.sampling),
    )
    return next(problems, None)


def expansion_refusal(request: Request, info: EngineInfo, added_tokens: int) -> str | None:
    """Why the prompt is too long once images have added to it, which only an engine can see."""
    expanded = replace(request, prompt=(0,) * (len(request.prompt) + added_tokens))
    if problem := next(_length_problems(expanded, info), None):
        return f"the images add at least {added_tokens} tokens, so {problem}"
    return None


def output_limit(request: Request, info: EngineInfo) -> int:
    """The most tokens that each choice may have."""
    if request.stopping.max_tokens is not None:
        return request.stopping.max_tokens
    return min(size for size, _ in _capacities(info)) - len(request.prompt)


def _capacities(info: EngineInfo) -> Iterator[tuple[int, str]]:
    yield info.max_seq_len, f"the context holds {info.max_seq_len} tokens"
    if info.num_blocks is not None:
        size = info.num_blocks * info.layout.block_size
        # The last token of an answer is never fed back, so it needs no room in the pool.
        yield size + 1, f"the worker's whole KV cache holds {size} tokens"


def _phase_problems(request: Request, info: EngineInfo) -> Iterator[str]:
    if (request.phase == "decode") != (request.ticket is not None):
        yield "a request has a ticket exactly when its phase is 'decode'"
    roles = ("encode",) if request.phase == "encode" else LANGUAGE_ROLES
    if all(role in info.role_refusals for role in roles):
        yield info.role_refusals[roles[0]]


def _image_problems(request: Request, info: EngineInfo) -> Iterator[str]:
    if request.images and not info.takes_images:
        yield "the request has images, but this worker serves text only"
    if (size := sum(len(image.data) for image in request.images)) > MAX_IMAGE_BYTES:
        yield f"the images have {size:,} bytes together; the limit is {MAX_IMAGE_BYTES:,}"


def _length_problems(request: Request, info: EngineInfo) -> Iterator[str]:
    length, stopping = len(request.prompt), request.stopping
    if length == 0:
        yield "the prompt has 0 tokens; it needs at least 1"
    if stopping.max_tokens is not None and stopping.max_tokens < 1:
        yield f"max_tokens is {stopping.max_tokens}; it must be at least 1"
    if not 0 <= request.resumed_tokens < max(length, 1):
        yield f"resumed_tokens is {request.resumed_tokens}, but the prompt has {length} tokens"
    if stopping.min_tokens < 0:
        yield f"min_tokens is {stopping.min_tokens}; it must be at least 0"
    wanted = 1 if request.phase == "prefill" else stopping.max_tokens or 1
    for size, limit in _capacities(info):
        if length + wanted > size:
            yield f"the prompt has {length} tokens and the answer needs {wanted}, but {limit}"
    # Prefill is not told the client's max_tokens.
    if request.phase != "prefill" and stopping.min_tokens > (most := output_limit(request, info)):
        yield f"min_tokens is {stopping.min_tokens}, but the answer can have at most {most} tokens"


def _sampling_problems(sampling: Sampling) -> Iterator[str]:
    for name, (low, high) in _SAMPLING_RANGES.items():
        value = getattr(sampling, name)
        if value is not None and not (math.isfinite(value) and low <= value <= high):
            yield f"{name} is {value}; it must be between {low} and {high}"
    if sampling.allowed_token_ids == ():
        yield "allowed_token_ids is empty; it needs at least 1 token"
    if () in sampling.banned_sequences:
        yield "a banned word has 0 tokens; each needs at least 1"


def _priority_problems(request: Request) -> Iterator[str]:
    if not 0 <= request.priority <= 1:
        yield f"priority is {request.priority}; it must be between 0 and 1"


def _prompt_logprobs_problems(request: Request, info: EngineInfo) -> Iterator[str]:
    sampling = request.sampling
    if sampling.prompt_logprobs is None:
        return
    option = "echo or prompt_logprobs"  # the frontend turns the first into the second
    if not info.gives_prompt_logprobs:
        yield f"this server does not support {option}"
    if request.images:
        yield f"{option} cannot be combined with images"
    length = len(request.prompt) - request.resumed_tokens
    if (values := length * (sampling.prompt_logprobs + 1) * sampling.n) > MAX_PROMPT_LOGPROBS:
        yield f"{option} asks for {values:,} values; the limit is {MAX_PROMPT_LOGPROBS:,}"


def _size_problems(request: Request, vocab_size: int) -> Iterator[str]:
    sampling = request.sampling
    sizes = [
        ("the banned words have", sum(map(len, sampling.banned_sequences)), MAX_LISTED_TOKENS),
        ("stop_token_ids has", len(request.stopping.stop_token_ids), MAX_LISTED_TOKENS),
        ("allowed_token_ids has", len(sampling.allowed_token_ids or ()), vocab_size),
        ("logit_bias has", len(sampling.logit_bias), vocab_size),
    ]
    for subject, size, limit in sizes:
        if size > limit:
            yield f"{subject} {size} tokens; the limit is {limit}"
    if (guide := sampling.guide) is not None:
        limit = MAX_REGEX_CHARACTERS if guide.kind == "regex" else MAX_GUIDE_CHARACTERS
        if len(guide.source) > limit:
            yield f"the {guide.kind} guide has {len(guide.source)} characters; the limit is {limit}"


def _token_problems(request: Request, vocab_size: int) -> Iterator[str]:
    sampling = request.sampling
    for name, token_ids in (
        ("the prompt", request.prompt),
        ("stop_token_ids", request.stopping.stop_token_ids),
        ("allowed_token_ids", sampling.allowed_token_ids or ()),
        ("logit_bias", [token_id for token_id, _ in sampling.logit_bias]),
        ("a banned word", tuple(chain.from_iterable(sampling.banned_sequences))),
    ):
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < vocab_size:
                yield f"{name} has token id {token_id}; the vocabulary is 0 to {vocab_size - 1}"


def _bias_problems(sampling: Sampling) -> Iterator[str]:
    seen = set()
    for token_id, bias in sampling.logit_bias:
        if token_id in seen:
            yield f"logit_bias has token id {token_id} more than once"
        if not -MAX_LOGIT_BIAS <= bias <= MAX_LOGIT_BIAS:
            yield (
                f"logit_bias is {bias} for token id {token_id}; "
                f"it must be between {-MAX_LOGIT_BIAS} and {MAX_LOGIT_BIAS}"
            )
        seen.add(token_id)
