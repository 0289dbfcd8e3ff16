"""Finds the model and the action in a path under /v2."""

import re

from aiohttp import web

from baton.gateways.answerer import Answerer
from baton.gateways.bodies import content_coding, json_reply, read_body
from baton.gateways.refusal import RefusalError
from baton.gateways.settings import GatewaySettings
from baton.gateways.v2 import metadata
from baton.gateways.v2.generate import GenerateRoutes
from baton.gateways.v2.infer import infer
from baton.gateways.v2.models import VERSION, ModelNames

# A served model's name may hold slashes, which clients do not escape.
_MODEL_PATH = re.compile(
    r"(?P<name>.+?)(?:/versions/(?P<version>[0-9]+))?"
    r"(?:/(?P<action>generate|generate_stream|infer|ready|config))?",
    re.DOTALL,
)
_POSTED = ("generate", "generate_stream", "infer")


class V2Routes:
    def __init__(self, settings: GatewaySettings, answerer: Answerer, models: ModelNames) -> None:
        self._limit = settings.max_body_bytes
        self._answerer = answerer
        self._models = models
        self._generator = GenerateRoutes(answerer)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v2", self._server),
            web.post("/v2/repository/index", self._index),
            web.route("*", "/v2/models/{path:.+}", self._model),
        ]

    async def _server(self, request: web.Request) -> web.Response:
        return json_reply(metadata.server())

    async def _index(self, request: web.Request) -> web.Response:
        names = await self._models.names()
        return json_reply([{"name": name, "version": VERSION, "state": "READY"} for name in names])

    async def _model(self, request: web.Request) -> web.StreamResponse:
        path = _MODEL_PATH.fullmatch(request.match_info["path"])
        assert path  # any text is a name
        name, version, action = path.groups()
        methods = ("POST",) if action in _POSTED else ("GET", "HEAD")
        if request.method not in methods:
            raise web.HTTPMethodNotAllowed(request.method, methods)
        if action in _POSTED:
            model = await self._models.resolve_waiting(name)
        else:
            model = await self._models.resolve(name, fresh=True)
        if version not in (None, VERSION):
            raise RefusalError(404, f"{name!r} has no version {version}; it has {VERSION}")
        if action == "ready":
            return web.Response()
        if action not in _POSTED:
            return json_reply(metadata.config(name) if action else metadata.model(name))
        if action != "infer" and content_coding(request):
            raise RefusalError(400, f"/{action} takes no compressed body")
        body = await read_body(request, self._limit)
        try:
            return await self._answer(action, request, body, name, model)
        except RefusalError as refusal:
            # The model may have gone since the last listing, and another may have its name now.
            if refusal.status != 404:
                raise
        model = await self._models.resolve_waiting(name, fresh=True)
        return await self._answer(action, request, body, name, model)

    async def _answer(
        self, action: str, request: web.Request, body: bytes, name: str, model: str
    ) -> web.StreamResponse:
        if action == "infer":
            return await infer(self._answerer, request, body, name, model)
        if action == "generate":
            return await self._generator.generate(body, name, model)
        return await self._generator.generate_stream(request, body, name, model)
