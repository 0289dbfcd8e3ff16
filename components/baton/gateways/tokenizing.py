"""vLLM's /tokenize and /detokenize, and Anthropic's count of a request's tokens."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec
from aiohttp import web

from baton.gateways.answerer import Answerer
from baton.gateways.bodies import json_reply, read_body
from baton.gateways.causes import NO_CAUSE, Causes
from baton.gateways.fields.body import Fields
from baton.gateways.fields.prompts import token_ids
from baton.gateways.fields.rules import drop_unset
from baton.gateways.frontend_client import FrontendClient
from baton.gateways.refusal import RefusalError, invalid
from baton.gateways.retries.retrier import Retrier
from baton.gateways.route_checks import count_message_tokens, prompt_token_ids
from baton.gateways.routes import CHAT, MESSAGES
from baton.gateways.served_models import ServedModel, ServedModels

_COUNT_TOKENS = f"{MESSAGES}/count_tokens"
_CHAT_FIELDS = (
    *("messages", "tools", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message"),
)
_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class TokenizingRoutes:
    def __init__(
        self,
        frontends: FrontendClient,
        retrier: Retrier,
        models: ServedModels,
        answerer: Answerer,
        max_body_bytes: int,
    ) -> None:
        self._frontends = frontends
        self._retrier = retrier
        self._models = models
        self._answerer = answerer
        self._causes = Causes(retrier, models)
        self._limit = max_body_bytes

    def routes(self) -> list[web.RouteDef]:
        handlers = {
            "/tokenize": self._tokenize,
            "/detokenize": self._detokenize,
            _COUNT_TOKENS: self._count,
        }
        return [web.post(path, self._handler(answer)) for path, answer in handlers.items()]

    def _handler(
        self, answer: Callable[[Fields], Awaitable[web.Response]]
    ) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            try:
                fields = await self._answerer.read_fields(await read_body(request, self._limit))
            except ValueError as error:
                raise RefusalError(400, f"the body is not a JSON object: {error}") from None
            drop_unset(fields)
            return await answer(fields)

        return handle

    async def _tokenize(self, fields: Fields) -> web.Response:
        model = await self._model(fields)
        tokenizer = await model.tokenizer("/tokenize")
        if "messages" in fields:
            tokens = await self._chat_tokens(model, fields)
        elif "prompt" in fields:
            adds = fields.get("add_special_tokens", bool) is not False
            tokens = await token_ids(tokenizer, fields.get("prompt", str), adds)
        else:
            raise invalid("prompt", "/tokenize needs a prompt or messages")
        info, wants_pieces = await model.info(), fields.get("return_token_strs", bool)
        return json_reply(
            {
                "count": len(tokens),
                "max_model_len": info and info.max_seq_len,
                "tokens": tokens,
                "token_strs": list(map(tokenizer.id_to_token, tokens)) if wants_pieces else None,
            }
        )

    async def _chat_tokens(self, model: ServedModel, fields: Fields) -> list[int]:
        for name in ("chat_template", "add_special_tokens"):
            if fields.get(name):
                raise invalid(name, f"{name} is not supported for messages")
        fields.set("model", model.name)
        body = {name: fields.get(name) for name in ("model", *_CHAT_FIELDS) if name in fields}
        try:
            return await prompt_token_ids(self._retrier, CHAT, body)
        except RefusalError as refusal:
            await self._causes.explain(refusal, CHAT, fields)
            raise

    async def _detokenize(self, fields: Fields) -> web.Response:
        tokenizer = await (await self._model(fields)).tokenizer("/detokenize")
        tokens = fields.get("tokens", list[_TokenId]) or []
        if unknown := [each for each in set(tokens) if tokenizer.id_to_token(each) is None]:
            raise invalid("tokens", f"tokens has the id {min(unknown)}, which the tokenizer lacks")
        (text,) = await asyncio.to_thread(tokenizer.decode_batch, [tokens], False)
        return json_reply({"prompt": text})

    async def _count(self, fields: Fields) -> web.Response:
        """The frontend's own count is a guess from the number of characters."""
        body: dict[str, Any] = {name: fields.get(name) for name in fields.raw}
        try:
            return json_reply({"input_tokens": await count_message_tokens(self._retrier, body)})
        except RefusalError as refusal:
            if refusal.message != NO_CAUSE:
                raise
        reply = json_reply(await self._frontends.call(_COUNT_TOKENS, body))
        reply.headers["Warning"] = '299 baton "this is an estimate: the model refuses the prompt"'
        return reply

    async def _model(self, fields: Fields) -> ServedModel:
        """As in vLLM, the only model need not be named. No worker checks these requests."""
        if not (name := fields.get("model", str | None)):
            if len(served := await self._frontends.models()) != 1:
                raise invalid("model", f"model is required, since {len(served)} are served")
            (name,) = served
        model, _ = await self._models.get(name)
        await model.refresh()
        return model
