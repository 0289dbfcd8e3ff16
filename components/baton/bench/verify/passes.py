"""One pass: a list of requests, sent to an OpenAI server some at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from baton.bench.serving.client import RequestOptions, connect
from baton.bench.verify.answers import Answer, read_answer
from baton.bench.verify.prompts import TextRequest
from baton.concurrency import map_concurrently
from baton.errors import BatonError

DEFAULT_OPTIONS = RequestOptions(prompts="text", extra_body={}, timeout=600)


async def run_pass(
    url: str,
    model: str,
    requests: Sequence[TextRequest],
    *,
    concurrency: int = 1,
    cache_salt: str | None = None,
    options: RequestOptions = DEFAULT_OPTIONS,
    on_answer: Callable[[Answer], None] = lambda _: None,
) -> list[Answer]:
    """The answers in the requests' order. `url` ends in /v1. A failure is an answer's `error`."""
    async with connect(url, options) as client:

        async def ask(request: TextRequest) -> Answer:
            try:
                answer = read_answer(await client.fetch(_body(model, request, cache_salt, options)))
            except BatonError as error:
                answer = Answer(error=str(error))
            on_answer(answer)
            return answer

        return await map_concurrently(ask, requests, concurrency)


def _body(
    model: str, request: TextRequest, cache_salt: str | None, options: RequestOptions
) -> bytes:
    body: dict[str, Any] = {
        "model": model,
        "max_tokens": request.max_tokens,
        "temperature": 0,
        "cache_salt": cache_salt,
    }
    if options.prompts == "chat":
        body |= {"messages": [{"role": "user", "content": request.prompt}], "logprobs": True}
    else:
        body |= {"prompt": request.prompt, "logprobs": 1}  # some servers read 0 as none
    body |= options.extra_body
    return msgspec.json.encode({key: value for key, value in body.items() if value is not None})
