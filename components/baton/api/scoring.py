"""What `LLM.score` asks an engine for, and what it makes of the frames. Pure."""

from collections.abc import Sequence

import msgspec

from baton.api.json_values import to_json_value
from baton.contract import EngineInfo, Request, Sampling, Stopping, Tokens, output_limit
from baton.contract.limits import refusal
from baton.errors import BatonError

_GREEDY = Sampling(temperature=0, prompt_logprobs=0)


def scoring_request(sequence: object, info: EngineInfo) -> Request:
    if not info.gives_prompt_logprobs:
        raise BatonError("score needs prompt logprobs, which this release of the engine lacks")
    token_ids = _token_ids(sequence, info.vocab_size)
    context = output_limit(Request("", ()), info)
    # A request needs room for an answer, so the last token of a full context has to be that answer.
    # Only the built-in engine is known to give a forced token the model's own logprob.
    longest = context if info.layout.engine == "builtin" else context - 1
    if not 1 <= len(token_ids) <= longest:
        raise BatonError(f"the sequence has {len(token_ids)} tokens; it must have 1 to {longest}")
    request = Request("", token_ids, _GREEDY, Stopping(1))
    if len(token_ids) == context:
        forced = msgspec.structs.replace(_GREEDY, logprobs=0, allowed_token_ids=token_ids[-1:])
        request = Request("", token_ids[:-1], forced, Stopping(1))
    if problem := refusal(request, info):
        raise BatonError(problem)
    return request


def read_scores(frames: Sequence[Tokens]) -> list[float]:
    first = frames[0]
    return [each.chosen for each in (*(first.prompt_logprobs or ()), *(first.logprobs or ()))]


def _token_ids(sequence: object, vocab_size: int) -> tuple[int, ...]:
    try:
        token_ids = msgspec.convert(to_json_value(sequence, "a sequence"), tuple[int, ...])
    except msgspec.ValidationError as error:
        raise BatonError(f"score takes a list of sequences of token ids: {error}") from None
    for position, token_id in enumerate(token_ids):
        if not 0 <= token_id < vocab_size:
            raise BatonError(
                f"the sequence has token id {token_id} at position {position}; the vocabulary is "
                f"0 to {vocab_size - 1}"
            )
    return token_ids
