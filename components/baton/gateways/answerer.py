"""Answers a request that runs the model, whichever door it came through."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from baton.cause_log import CauseLog
from baton.gateways.causes import Causes
from baton.gateways.chunks.mender import Mender, mended
from baton.gateways.chunks.stops import stop_mender
from baton.gateways.chunks.token_bytes import bytes_mender
from baton.gateways.fields import limits
from baton.gateways.fields.bad_words import MAX_WORDS, BadWords
from baton.gateways.fields.body import Fields
from baton.gateways.fields.prompts import has_text_prompt, rewrite_prompts
from baton.gateways.fields.rules import apply_rules, drop_unset
from baton.gateways.frontend_client import JSON_HEADERS, Headers, json_chunks
from baton.gateways.prompts.replies import with_prompt_data
from baton.gateways.prompts.requests import prompt_request
from baton.gateways.refusal import RefusalError, invalid
from baton.gateways.retries.retrier import Answer, Retrier
from baton.gateways.routes import CHAT, COMPLETIONS
from baton.gateways.served_models import NEEDS_NVEXT, ServedModel, ServedModels
from baton.runtime.gateway_link import OTHER_TOKENIZER_MESSAGE, TOKENIZER_DIGEST, metadata_header
from baton.runtime.openai_wire import split_events

logger = logging.getLogger(__name__)

_NOT_JSON = "the body is not strict JSON, so its fields were passed on unchecked"
_NO_TOOLS = ("none", {"type": "none"})
_Words = Annotated[
    list[Annotated[str, msgspec.Meta(min_length=1)]], msgspec.Meta(max_length=MAX_WORDS)
]


@dataclass
class _Rewriting:
    """What the rewriting of a request leaves to be done for its answer."""

    headers: list[tuple[str, str]] = field(default_factory=list)  # for the frontend
    warnings: list[str] = field(default_factory=list)
    menders: list[Mender] = field(default_factory=list)
    texts: tuple[str, ...] = ()


class Answerer:
    def __init__(self, retrier: Retrier, models: ServedModels) -> None:
        self._retrier = retrier
        self._models = models
        self._bad_words = BadWords(retrier)
        self._causes = Causes(retrier, models)
        self._tool_log = CauseLog(logger, "A request has tools, but %s")

    @contextlib.asynccontextmanager
    async def answer(self, target: str, body: bytes, headers: Headers) -> AsyncIterator[Answer]:
        """It raises `RefusalError`, and so may the answer's pieces."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                answer = await self._open(stack, target, body, headers)
            except RefusalError as refusal:
                if refusal.message != OTHER_TOKENIZER_MESSAGE:
                    raise
                self._models.forget(Fields(body).get("model"))
                answer = await self._open(stack, target, body, headers)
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

    async def read_fields(self, body: bytes) -> Fields:
        """Raises `ValueError` for a body that is no JSON object, and refuses one past a limit."""
        limits.check_structure(body)
        try:
            fields = Fields(body)
        except RecursionError as error:
            raise ValueError(error) from None
        limits.check_options(fields)
        if limits.has_long_text(fields):
            name = fields.get("model", str | None)
            info = (await self._models.get(name))[1] if name else None
            await asyncio.to_thread(limits.check_text, fields, info.max_seq_len if info else None)
        return fields

    async def _open(
        self, stack: contextlib.AsyncExitStack, target: str, body: bytes, headers: Headers
    ) -> Answer:
        path = target.partition("?")[0]
        try:
            fields = await self.read_fields(body)
        except ValueError as error:
            if len(body) > limits.MAX_ITEMS:  # nothing else would bound it
                raise RefusalError(400, f"the body is not a JSON object: {error}") from None
            # The frontend forgives some faults, such as a line break in a string.
            tried = self._retrier.answer(target, None, body, headers)
            return _with_warnings(await stack.enter_async_context(tried), [_NOT_JSON])
        if not (model := fields.get("model", str | None)):
            raise invalid("model", "model is required")
        rewriting = await self._rewrite(path, model, fields)
        asked = prompt_request(path, body := fields.encode())
        tried = self._retrier.answer(
            target, model, asked.body if asked else body, [*headers, *rewriting.headers]
        )
        try:
            answer = mended(await stack.enter_async_context(tried), rewriting.menders)
        except RefusalError as refusal:
            await self._causes.explain(refusal, path, fields)
            raise
        if asked and asked.needs_mending:
            asked = dataclasses.replace(asked, texts=rewriting.texts or asked.texts)
            answer = with_prompt_data(answer, asked)
        return _with_warnings(answer, rewriting.warnings)

    async def _rewrite(self, path: str, name: str, fields: Fields) -> _Rewriting:
        rewriting, has_bias = _Rewriting(), "logit_bias" in fields
        if path in (CHAT, COMPLETIONS):
            rewriting.warnings += apply_rules(path, fields)
            if words := fields.pop("bad_words", _Words):
                given = fields.get("bad_words_token_ids", list) or []
                fields.set("bad_words_token_ids", given + await self._bad_words.tokens(name, words))
        else:
            drop_unset(fields)
        has_logprobs = path == CHAT and fields.get("logprobs") is True
        has_tools = "tools" in fields and fields.get("tool_choice") not in _NO_TOOLS
        reads_prompt = path == COMPLETIONS and (
            has_text_prompt(fields) or "truncate_prompt_tokens" in fields
        )
        model: ServedModel | None = None
        if has_bias or has_logprobs or has_tools or reads_prompt:
            model, info = await self._models.get(name)
            if info is None:
                rewriting.warnings.append(f"logit_bias and start tokens need {NEEDS_NVEXT}")
            else:
                digest = str(info.tokenizer_digest)
                rewriting.headers.append((metadata_header(TOKENIZER_DIGEST), digest))
                if has_tools and info.tool_problem:
                    rewriting.warnings.append(f"tools may have no effect: {info.tool_problem}")
                    self._tool_log.note(info.tool_problem)
                if has_logprobs and info.tokenizer_digest:
                    tokenizer = await model.tokenizer("logprobs")
                    rewriting.menders.append(bytes_mender(fields, tokenizer))
        if path == COMPLETIONS:
            rewriting.texts = await rewrite_prompts(fields, model)
        if path in (CHAT, COMPLETIONS) and (mender := stop_mender(fields)):
            rewriting.menders.append(mender)
        return rewriting


def _with_warnings(answer: Answer, warnings: list[str]) -> Answer:
    for warning in warnings:  # a worker wrote some of these, so they may hold anything
        text = "".join(
            each if " " <= each <= "~" and each not in '"\\' else "'" for each in warning
        )
        answer.headers.append(("Warning", f'299 baton "{text}"'))
    return answer
