"""The gateway's routes, its key, and the shape of its errors."""

import asyncio
import hashlib
import hmac
from collections.abc import Callable, Collection

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from baton.gateways.answerer import Answerer
from baton.gateways.bodies import json_reply
from baton.gateways.error_shapes import error_body
from baton.gateways.frontend_client import FrontendClient, Headers
from baton.gateways.proxy import Proxy
from baton.gateways.refusal import RefusalError
from baton.gateways.request_log import RequestLog, add_reply_headers
from baton.gateways.retries.retrier import Retrier
from baton.gateways.settings import GatewaySettings
from baton.gateways.tokenizing import TokenizingRoutes
from baton.gateways.v2.models import ModelNames
from baton.gateways.v2.routes import V2Routes


def make_app(
    settings: GatewaySettings,
    frontends: FrontendClient,
    stopping: asyncio.Event,
    expected_models: Callable[[], Collection[str]] = tuple,
) -> web.Application:
    answerer = Answerer(Retrier(frontends, settings.retry_seconds, stopping, expected_models))
    models = ModelNames(frontends, answerer.retrier)
    health: dict[str, Handler] = {
        "/v2/health/live": _live,
        "/v2/health/ready": _readiness(models, 400),  # Triton's status for not ready
    }
    if not settings.open:  # an open gateway leaves these two to the frontend
        health |= {"/live": _live, "/health": _readiness(models, 503)}
    app = web.Application(middlewares=[_errors(settings.log_requests)])
    app.on_response_prepare.append(add_reply_headers)
    if settings.api_key:
        app.middlewares.append(_key_check(settings.api_key, frozenset(health)))
    app.add_routes(web.get(path, handler) for path, handler in health.items())
    app.add_routes(V2Routes(settings, answerer, models).routes())
    app.add_routes(TokenizingRoutes(settings, frontends, answerer).routes())
    # A path may hold a model's name, and a dot would not match a newline in that.
    passed = ("/" if settings.open else "/v1/") + r"{rest:[\s\S]*}"
    app.router.add_route("*", passed, Proxy(settings, frontends, answerer).forward)
    return app


async def _live(request: web.Request) -> web.Response:
    return web.Response()


def _readiness(models: ModelNames, status_if_not: int) -> Handler:
    async def ready(request: web.Request) -> web.Response:
        try:
            await models.served()
        except RefusalError as refusal:
            raise RefusalError(status_if_not, refusal.message) from None
        return web.Response()

    return ready


def _key_check(key: str, open_paths: frozenset[str]) -> Middleware:
    expected = _digest(key)

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.rel_url.raw_path not in open_paths:
            scheme, _, token = request.headers.get("Authorization", "").partition(" ")
            bearer = token if scheme.lower() == "bearer" else ""
            given = (bearer, request.headers.get("x-api-key", ""))
            if not any(hmac.compare_digest(_digest(each.strip()), expected) for each in given):
                raise RefusalError(
                    401, "send the API key as `Authorization: Bearer KEY` or as `x-api-key: KEY`"
                )
        return await handler(request)

    return check


def _digest(key: str) -> bytes:
    """Digests have one length, so the comparison's time hides the key's length too."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _errors(log_served: bool) -> Middleware:
    @web.middleware
    async def answer(request: web.Request, handler: Handler) -> web.StreamResponse:
        log, fault, headers = RequestLog.begin(request, log_served), None, []
        try:
            return await handler(request)
        except RefusalError as error:
            refusal = error
            headers = [each for each in error.headers if each[0].lower().startswith("x-")]
        except web.HTTPMethodNotAllowed as error:
            allowed = error.headers["Allow"]
            refusal = RefusalError(405, f"this route takes {allowed}, not {request.method}")
            headers = [("Allow", allowed)]
        except web.HTTPNotFound:
            refusal = RefusalError(404, f"there is no route {request.rel_url.raw_path!a}")
        except ConnectionError:  # the client left, so nobody reads this
            return _error_reply(request, RefusalError(400, "the connection was lost"), [])
        except Exception as error:
            if request.writer.output_size:
                raise
            refusal = RefusalError(500, "a fault in the gateway; its log has the cause")
            fault = error
        log.note_refusal(refusal, fault)
        return _error_reply(request, refusal, headers)

    return answer


def _error_reply(request: web.Request, refusal: RefusalError, headers: Headers) -> web.Response:
    reply = json_reply(error_body(request.path, refusal), refusal.status)
    reply.headers.extend(headers)
    if reply.status == 401:
        reply.headers["WWW-Authenticate"] = "Bearer"
    if reply.status == 503:
        reply.headers["Retry-After"] = "1"
    return reply
