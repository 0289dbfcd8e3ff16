"""Sends a request until it is answered, or until another try cannot help."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator
from dataclasses import dataclass
from typing import cast

import aiohttp
import msgspec

from baton.gateways.frontend_client import JSON_HEADERS, FrontendClient, Headers
from baton.gateways.refusal import FrontendLostError, RefusalError
from baton.gateways.retries.replay import DivergenceError, Replay
from baton.gateways.retries.streams import pieces_until_error
from baton.gateways.retries.transcript import Transcript
from baton.gateways.shared_call import SharedCall
from baton.runtime.addresses import model_ready_path
from baton.runtime.gateway_link import (
    OTHER_TOKENIZER_MESSAGE,
    QUEUE_FULL_MESSAGE,
    QUEUE_FULL_STATUS,
    SEED,
    metadata_header,
)
from baton.runtime.openai_wire import END_EVENT, split_events

logger = logging.getLogger(__name__)

# A try that ran this long may itself be what kills workers, so few of those are repeated.
_COSTLY_SECONDS = 1
MAX_COSTLY_RETRIES = 4
# While old and new weights both serve, the frontend draws one of them for each try.
MAX_REDRAWS = 32
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5
_LISTING_SECONDS = 0.05  # for which the waiting requests share one list of models
_TRANSIENT = (500, 502, 503, 504)
_WORKERS_OWN_FAULT = "Internal server error"  # the frontend's words for an exception in a worker
_SEED_HEADER = metadata_header(SEED)
_NO_WORKER = "no worker is available at present; try again later"
_DIVERGED = (
    "the answer was lost with a worker or a frontend, and a second run gave another one; only "
    "workers with exact numerics and the same weights repeat a sampled answer"
)


@dataclass
class Answer:
    """A 200 of a frontend. Each piece of a stream holds whole events."""

    headers: list[tuple[str, str]]
    is_stream: bool
    pieces: AsyncIterator[bytes]

    async def read(self) -> bytes:
        return b"".join([piece async for piece in self.pieces])


class _Budget:
    """How long one request may still wait, and how many costly tries it has left."""

    def __init__(self, seconds: float, stopping: asyncio.Event) -> None:
        self._seconds = seconds
        self._stopping = stopping
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE_SECONDS
        self._costly_retries = 0

    def allows_retry(self, is_costly: bool) -> bool:
        self._costly_retries += is_costly
        if self._deadline is None or is_costly:
            self._deadline, self._pause = time.monotonic() + self._seconds, _FIRST_PAUSE_SECONDS
        return self._costly_retries <= MAX_COSTLY_RETRIES

    async def pause(self) -> bool:
        """False, at once, if the time is up."""
        assert self._deadline is not None
        if (left := self._deadline - time.monotonic()) <= 0 or self._stopping.is_set():
            return False
        await asyncio.sleep(min(self._pause, left))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return True


class Retrier:
    def __init__(
        self,
        frontends: FrontendClient,
        seconds: float,
        stopping: asyncio.Event | None = None,
        expected_models: Callable[[], Collection[str]] = tuple,
    ) -> None:
        """`seconds` is how long a request waits for a fault to pass. With 0 it has one try.

        None waits once `stopping` is set, since a graph stops its workers before its gateways.
        A request for one of `expected_models` waits for it even while other models are served.
        """
        self._stopping = stopping or asyncio.Event()
        self._frontends = frontends
        self._seconds = seconds
        self._expected_models = expected_models
        self._models = SharedCall(self._list_models, _LISTING_SECONDS)

    @contextlib.asynccontextmanager
    async def answer(
        self, target: str, model: str, body: bytes, headers: Headers
    ) -> AsyncIterator[Answer]:
        """It raises `RefusalError`, and so may the answer's pieces."""
        if not any(name.lower() == _SEED_HEADER for name, _ in headers):  # an outer gateway's
            headers = [*headers, (_SEED_HEADER, secrets.token_hex(8))]
        async with contextlib.aclosing(self._tries(target, model, body, headers)) as tries:
            reply = cast(aiohttp.ClientResponse, await anext(tries))
            pieces = cast(AsyncIterator[bytes], tries)
            yield Answer(list(reply.headers.items()), _is_stream(reply), pieces)

    async def post(self, path: str, body: dict[str, object]) -> bytes:
        """The whole reply to a request of the gateway's own."""
        model, data = cast(str, body.get("model")), msgspec.json.encode(body)
        async with self.answer(path, model, data, JSON_HEADERS) as answer:
            return await answer.read()

    async def served_models(self) -> list[str]:
        """The names of the models that can serve. It waits for one as a request does."""
        budget = _Budget(self._seconds, self._stopping)
        budget.allows_retry(is_costly=False)
        while not (models := await self._models()):
            if not await budget.pause():
                raise RefusalError(503, _NO_WORKER)
        return models

    async def _tries(
        self, target: str, model: str, body: bytes, headers: Headers
    ) -> AsyncGenerator[aiohttp.ClientResponse | bytes, None]:
        """First the reply that has the headers, once its first piece has come. Then the pieces."""
        budget, sent = _Budget(self._seconds, self._stopping), Transcript()
        has_begun, last, redraws = False, b"", iter(range(MAX_REDRAWS))
        while True:
            tried_at = time.monotonic()
            try:
                async with self._frontends.request("POST", target, body, headers) as reply:
                    if reply.status != 200:
                        raise await _refusal(reply)
                    if not _is_stream(reply):
                        whole = await reply.read()
                        yield reply
                        yield whole
                        return
                    pieces = pieces_until_error(reply.content)
                    async for piece in _new_parts(pieces, sent) if has_begun else pieces:
                        if not has_begun:
                            has_begun = True
                            yield reply
                        sent.add(last := piece)
                        yield piece
                    if not has_begun:
                        yield reply
                    return
            except DivergenceError:
                if await self._may_redraw(model, redraws):
                    continue
                logger.warning("A stream was cut off: %s", _DIVERGED)
                raise RefusalError(503, _DIVERGED) from None
            except RefusalError as failure:
                if last.endswith(END_EVENT):
                    return
                if not sent.is_whole:
                    raise
                if has_begun and failure.message == OTHER_TOKENIZER_MESSAGE:
                    if await self._may_redraw(model, redraws):
                        continue
                    raise RefusalError(503, _DIVERGED) from None
                await self._wait_or_raise(failure, model, budget, time.monotonic() - tried_at)

    async def _may_redraw(self, model: str, redraws: Iterator[int]) -> bool:
        """Whether another try may reach the weights that began the answer."""
        if next(redraws, None) is None:
            return False
        try:
            report = await self._frontends.call(model_ready_path(model))
        except (RefusalError, ValueError):
            return False
        return sum(bool(each.get("ready")) for each in report.get("namespaces", {}).values()) > 1

    async def _wait_or_raise(
        self, failure: RefusalError, model: str, budget: _Budget, seconds_tried: float
    ) -> None:
        if not _may_pass(failure):
            raise failure
        models = await self._models()
        is_missing = failure.status == 404 and model not in models
        if is_missing and models and model not in await asyncio.to_thread(self._expected_models):
            failure.message = f"The model {model!a:.200} was not found; use {', '.join(models)}"
            failure.code, failure.param = "model_not_found", "model"
            raise failure
        is_costly = seconds_tried > _COSTLY_SECONDS or failure.message == _WORKERS_OWN_FAULT
        # A 404 for a model that is listed may mean that its workers do not offer this route.
        if budget.allows_retry(is_costly or (failure.status == 404 and not is_missing)):
            while await budget.pause():
                if models := await self._models():
                    return
        if (models and not is_missing) or isinstance(failure, FrontendLostError):
            raise failure
        raise RefusalError(503, _NO_WORKER)

    async def _list_models(self) -> list[str]:
        try:
            return await self._frontends.models()
        except (RefusalError, ValueError):
            return []


async def _new_parts(pieces: AsyncIterator[bytes], sent: Transcript) -> AsyncIterator[bytes]:
    replay = await asyncio.to_thread(lambda: Replay(sent.events()))
    try:
        async for piece in pieces:
            for event in split_events(piece)[0]:
                if part := replay.new_part(event):
                    yield part
    except RefusalError as failure:
        failure.events = b""  # they have the second run's ids
        raise


def _is_stream(reply: aiohttp.ClientResponse) -> bool:
    return reply.headers.get("Content-Type", "").startswith("text/event-stream")


async def _refusal(reply: aiohttp.ClientResponse) -> RefusalError:
    refusal = RefusalError.from_reply(reply.status, await reply.read())
    refusal.headers = list(reply.headers.items())
    if reply.status == QUEUE_FULL_STATUS and "overloaded" not in refusal.message:
        refusal.status, refusal.message = 503, QUEUE_FULL_MESSAGE
        refusal.headers.append(("Retry-After", "1"))
    return refusal


def _may_pass(failure: RefusalError) -> bool:
    """A refusal that says when to come back is one for want of room, or has had its tries."""
    if any(name.lower() == "retry-after" for name, _ in failure.headers):
        return False
    if failure.status == 404:  # the frontend drops its routes while no model offers them
        return not failure.reply or "Model" in failure.message
    return failure.status in _TRANSIENT
