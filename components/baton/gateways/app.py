"""The gateway's routes, its key, and the shape of its errors."""

import asyncio
import hashlib
import hmac
import logging
from collections.abc import Callable, Collection

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from baton.gateways.answerer import Answerer
from baton.gateways.bodies import json_reply
from baton.gateways.error_shapes import error_body
from baton.gateways.frontend_client import FrontendClient
from baton.gateways.proxy import Proxy
from baton.gateways.refusal import RefusalError
from baton.gateways.retries.retrier import Retrier
from baton.gateways.settings import GatewaySettings
from baton.gateways.tokenizing import TokenizingRoutes
from baton.gateways.v2.models import ModelNames
from baton.gateways.v2.routes import V2Routes

logger = logging.getLogger(__name__)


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
    app = web.Application(middlewares=[_errors])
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


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RefusalError as refusal:
        reply = json_reply(error_body(request.path, refusal), refusal.status)
        reply.headers.extend(each for each in refusal.headers if each[0].lower().startswith("x-"))
    except web.HTTPMethodNotAllowed as error:
        allowed = error.headers["Allow"]
        reply = _error_reply(request, 405, f"this route takes {allowed}, not {request.method}")
        reply.headers["Allow"] = allowed
    except web.HTTPNotFound:
        reply = _error_reply(request, 404, f"there is no route {request.rel_url.raw_path!a}")
    except ConnectionError:  # the client left, so nobody reads this
        reply = _error_reply(request, 400, "the connection was lost")
    except Exception:
        if request.writer.output_size:
            raise
        logger.exception("A request for %a failed", request.rel_url.raw_path)
        reply = _error_reply(request, 500, "a fault in the gateway; its log has the cause")
    if reply.status == 401:
        reply.headers["WWW-Authenticate"] = "Bearer"
    if reply.status == 503:
        reply.headers["Retry-After"] = "1"
    return reply


def _error_reply(request: web.Request, status: int, message: str) -> web.Response:
    return json_reply(error_body(request.path, RefusalError(status, message)), status)
