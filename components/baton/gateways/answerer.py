"""Answers a request that runs the model, whichever door it came through."""

import contextlib
import dataclasses
import re
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from baton.gateways.causes import Causes
from baton.gateways.chunks.mender import mended
from baton.gateways.fields.body import Fields
from baton.gateways.frontend_client import JSON_HEADERS, Headers, json_chunks
from baton.gateways.prompts.replies import with_prompt_data
from baton.gateways.prompts.requests import prompt_request
from baton.gateways.refusal import RefusalError, invalid
from baton.gateways.retries.retrier import MAX_REDRAWS, Answer, Retrier
from baton.gateways.rewriter import Rewriter
from baton.gateways.served_models import ServedModels
from baton.runtime.gateway_link import OTHER_TOKENIZER_MESSAGE
from baton.runtime.openai_wire import split_events

_UNFIT_FOR_QUOTES = re.compile(r'[^ -~]|["\\]')


class Answerer:
    def __init__(self, retrier: Retrier) -> None:
        self.retrier = retrier
        self.models = ServedModels(self.retrier)
        self.rewriter = Rewriter(self.retrier, self.models)
        self.causes = Causes(self.retrier, self.models)

    @contextlib.asynccontextmanager
    async def answer(self, target: str, body: bytes, headers: Headers) -> AsyncIterator[Answer]:
        """It raises `RefusalError`, and so may the answer's pieces."""
        async with contextlib.AsyncExitStack() as stack:
            for tries_left in reversed(range(MAX_REDRAWS)):
                try:
                    answer = await self._open(stack, target, Fields(body), headers)
                    break
                except RefusalError as refusal:
                    if refusal.message != OTHER_TOKENIZER_MESSAGE or not tries_left:
                        raise
                    self.models.forget(Fields(body).get("model"))
            yield answer

    async def call(self, path: str, body: object) -> Any:
        """The JSON of a whole answer."""
        async with self.answer(path, msgspec.json.encode(body), JSON_HEADERS) as answer:
            return msgspec.json.decode(await answer.read())

    @contextlib.asynccontextmanager
    async def events(self, path: str, body: object) -> AsyncIterator[AsyncIterator[list[Any]]]:
        """A stream's JSON chunks, as many at a time as have arrived. `body` must ask for one."""
        async with self.answer(path, msgspec.json.encode(body), JSON_HEADERS) as answer:
            yield json_chunks(split_events(piece)[0] async for piece in answer.pieces)

    async def _open(
        self, stack: contextlib.AsyncExitStack, target: str, fields: Fields, headers: Headers
    ) -> Answer:
        path = target.partition("?")[0]
        if not (model := fields.get("model", str | None)):
            raise invalid("model", "model is required")
        rewriting = await self.rewriter.rewrite(path, model, fields)
        asked = prompt_request(path, fields)
        tried = self.retrier.answer(
            target, model, fields.encode(), [*headers, *rewriting.headers.items()]
        )
        try:
            answer = mended(await stack.enter_async_context(tried), rewriting.menders)
        except RefusalError as refusal:
            await self.causes.explain(refusal, path, fields)
            raise
        if asked and asked.needs_mending:
            asked = dataclasses.replace(asked, texts=rewriting.texts or asked.texts)
            answer = with_prompt_data(answer, asked)
        answer.headers += map(warning_header, dict.fromkeys(rewriting.warnings))
        return answer


def warning_header(text: str) -> tuple[str, str]:
    quoted = _UNFIT_FOR_QUOTES.sub("'", text)  # a worker wrote some warnings
    return "Warning", f'299 baton "{quoted}"'
