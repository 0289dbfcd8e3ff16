"""vLLM's /tokenize and /detokenize, and the routes that count a request's tokens."""

import asyncio
from typing import Annotated, Any

import msgspec
from aiohttp import web

from baton.gateways.answerer import Answerer, warning_header
from baton.gateways.bodies import json_reply, read_body, read_open_body
from baton.gateways.fields import limits
from baton.gateways.fields.body import Fields
from baton.gateways.fields.prompt_tokens import token_ids
from baton.gateways.fields.rules import drop_unset
from baton.gateways.frontend_client import FrontendClient
from baton.gateways.refusal import RefusalError, invalid
from baton.gateways.route_checks import count_input_tokens, prompt_token_ids
from baton.gateways.routes import CHAT, MESSAGES, RESPONSES
from baton.gateways.served_models import ServedModel
from baton.gateways.settings import GatewaySettings
from baton.runtime.gateway_link import ModelInfo

_COUNTED_ROUTES = {f"{MESSAGES}/count_tokens": MESSAGES, f"{RESPONSES}/input_tokens": RESPONSES}
_CHAT_FIELDS = (
    *("messages", "tools", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message"),
)
_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class TokenizingRoutes:
    def __init__(
        self, settings: GatewaySettings, frontends: FrontendClient, answerer: Answerer
    ) -> None:
        self._limit = settings.max_body_bytes
        self._read_body = read_open_body if settings.open else read_body
        self._frontends = frontends
        self._answerer = answerer

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            *(web.post(path, self._count) for path in _COUNTED_ROUTES),
        ]

    async def _tokenize(self, request: web.Request) -> web.Response:
        fields = await self._fields(request)
        model = await self._model(fields)
        tokenizer = await model.tokenizer("/tokenize")
        if "messages" in fields:
            tokens = await self._chat_tokens(fields)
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

    async def _chat_tokens(self, fields: Fields) -> list[int]:
        for name in ("chat_template", "add_special_tokens"):
            if fields.get(name):
                raise invalid(name, f"{name} is not supported for messages")
        body = {name: fields.get(name) for name in ("model", *_CHAT_FIELDS) if name in fields}
        try:
            return await prompt_token_ids(self._answerer.retrier, CHAT, body)
        except RefusalError as refusal:
            await self._answerer.causes.explain(refusal, CHAT, fields)
            raise

    async def _detokenize(self, request: web.Request) -> web.Response:
        fields = await self._fields(request)
        tokenizer = await (await self._model(fields)).tokenizer("/detokenize")
        tokens = fields.get("tokens", list[_TokenId]) or []
        if unknown := [each for each in set(tokens) if tokenizer.id_to_token(each) is None]:
            raise invalid("tokens", f"tokens has the id {min(unknown)}, which the tokenizer lacks")
        (text,) = await asyncio.to_thread(tokenizer.decode_batch, [tokens], False)
        return json_reply({"prompt": text})

    async def _count(self, request: web.Request) -> web.Response:
        """The frontend's own count is a guess from the characters, but it takes any request."""
        fields, counted = await self._fields(request), _COUNTED_ROUTES[request.path]
        info = None
        try:
            model, _ = await self._answerer.models.get(await self._name(fields))
            await _check_limits(fields, info := await model.fresh_info())
            body: dict[str, Any] = {name: fields.get(name) for name in fields.raw}
            count = await count_input_tokens(self._answerer.retrier, counted, body)
        except RefusalError as refusal:
            if refusal.status in (413, 503):
                raise
            await _check_limits(fields, info)  # they hold for a guess too, and for any model's name
            guess = await self._frontends.call(request.path, msgspec.Raw(fields.encode()))
            reply = json_reply(guess)
            reply.headers.add(*warning_header(f"this is an estimate: {refusal.message:.200}"))
            return reply
        kind = {"object": "response.input_tokens"} if counted == RESPONSES else {}
        return json_reply(kind | {"input_tokens": count})

    async def _fields(self, request: web.Request) -> Fields:
        fields = Fields(await self._read_body(request, self._limit))
        drop_unset(fields)
        return fields

    async def _model(self, fields: Fields) -> ServedModel:
        """This also checks the request's limits."""
        name = await self._name(fields)
        await self._answerer.rewriter.check_limits(name, fields)
        model, _ = await self._answerer.models.get(name)
        await model.fresh_info()
        return model

    async def _name(self, fields: Fields) -> str:
        """As in vLLM, the only model need not be named."""
        if not (name := fields.get("model", str | None)):
            name, *others = await self._answerer.retrier.served_models()
            if others:
                raise invalid("model", "model is required, since several are served")
            fields.set("model", name)
        return str(name)


async def _check_limits(fields: Fields, info: ModelInfo | None) -> None:
    limits.check_options(fields)
    if limits.has_long_text(fields):
        await asyncio.to_thread(limits.check_text, fields, info)
