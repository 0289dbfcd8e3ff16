"""One handler for each role: Dynamo's requests go in, chunks or a Dynamo error come out."""

import asyncio
import contextlib
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator

from dynamo.llm.exceptions import (
    Disconnected,
    DynamoException,
    EngineShutdown,
    HttpError,
    InvalidArgument,
)
from dynamo.runtime import Context
from msgspec.structs import replace

from baton.contract import (
    CodecError,
    EngineClient,
    Failure,
    Request,
    Sampling,
    Stream,
    Ticket,
    Tokens,
    TransferReport,
    assemble,
    ticket_from_text,
    ticket_to_text,
)
from baton.runtime.route_check import ROUTE_CHECK
from baton.settings.worker import Role
from baton.worker.chunks import Chunk, ChunkWriter
from baton.worker.metrics import WorkerMetrics
from baton.worker.requests import Body, RefusedError, to_request

logger = logging.getLogger(__name__)

# Dynamo sends a migrated request again under its old id, and the engine needs a new one.
_serial_numbers = itertools.count()


class Handler(ABC):
    def __init__(self, client: EngineClient, defaults: Sampling, metrics: WorkerMetrics) -> None:
        self._client = client
        self._defaults = defaults
        self._metrics = metrics

    async def generate(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        """Dynamo passes the second argument only if it is named `context`."""
        if ROUTE_CHECK in (body.get("annotations") or ()):
            yield self._route_check_answer()
            return
        try:
            async for chunk in self._answer(body, context):
                yield chunk
        except (DynamoException, HttpError):
            raise
        except Exception as error:  # Dynamo would blame the client for a ValueError or TypeError
            logger.exception("Request %s failed", context.id())
            raise HttpError(500, str(error)) from None

    @abstractmethod
    def _answer(self, body: Body, context: Context) -> AsyncIterator[Chunk]: ...

    def _route_check_answer(self) -> Chunk:
        return {"token_ids": [], "finish_reason": "stop"}

    def _translate(self, body: Body, context: Context) -> Request:
        try:
            return to_request(body, f"{context.id()}.{next(_serial_numbers)}", self._defaults)
        except RefusedError as error:
            raise InvalidArgument(str(error)) from None

    @contextlib.contextmanager
    def _submitted(self, request: Request, context: Context) -> Iterator[Stream]:
        stream = self._client.submit(request)
        # Dynamo abandons the generator of a client that left, so `finally` alone would come late.
        gone = asyncio.ensure_future(context.async_killed_or_stopped())
        gone.add_done_callback(lambda _: stream.abort())
        try:
            yield stream
        finally:
            gone.cancel()
            stream.abort()

    async def _stream(self, request: Request, context: Context) -> AsyncIterator[Chunk]:
        writer = ChunkWriter(len(request.prompt))
        with self._submitted(request, context) as stream:
            async for frame in stream:
                if isinstance(frame, Tokens):
                    yield writer.chunk(
                        frame.choice,
                        frame.token_ids,
                        frame.logprobs,
                        frame.finish,
                        frame.cached_tokens,
                    )
                elif frame.reason in ("cancelled", "error") and not context.is_stopped():
                    raise _dynamo_error(request, frame.failure)


class AggregatedHandler(Handler):
    def _answer(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        return self._stream(self._translate(body, context), context)


class PrefillHandler(Handler):
    """Answers with one chunk, whose `disaggregated_params` the frontend gives to decode."""

    def _route_check_answer(self) -> Chunk:
        return _handoff()

    async def _answer(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        request = self._translate(body, context)
        if not request.probe:  # a canary is answered here, and so takes no lease
            # The frontend has replaced the client's max_tokens with 1.
            stopping = replace(request.stopping, max_tokens=None)
            request = replace(request, phase="prefill", stopping=stopping)
        with self._submitted(request, context) as stream:
            response = await assemble(stream)
        if response.reason in ("cancelled", "error"):
            raise _dynamo_error(request, response.failure)
        if response.ticket is not None:
            yield _handoff(ticket=ticket_to_text(response.ticket))
            return
        # The frontend would pass on only one chunk of ours, so decode relays a whole answer.
        writer, cached = ChunkWriter(len(request.prompt)), response.cached_tokens
        yield _handoff(
            answer=[
                writer.chunk(choice.index, choice.token_ids, choice.logprobs, choice.finish, cached)
                for choice in response.choices
            ]
        )


class DecodeHandler(Handler):
    """Continues from prefill's ticket, and computes the prompt itself when there is none."""

    _last_ticket_problem = ""

    def _answer(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        handoff = (body.get("prefill_result") or {}).get("disaggregated_params")
        if isinstance(handoff, dict) and "answer" in handoff:
            return _relay(handoff["answer"])
        ticket = None if handoff is None else self._read_ticket(handoff)
        return self._stream(self._continuation(body, context, ticket), context)

    def _continuation(self, body: Body, context: Context, ticket: Ticket | None) -> Request:
        if ticket is None:
            return self._translate(body, context)
        try:
            return replace(self._translate(body, context), phase="decode", ticket=ticket)
        except Exception:
            self._client.release(ticket)
            raise

    def _read_ticket(self, handoff: object) -> Ticket | None:
        try:
            if not isinstance(handoff, dict) or not isinstance(handoff.get("ticket"), str):
                raise CodecError("the prefill worker sent none; is it a Baton worker?")
            return ticket_from_text(handoff["ticket"])
        except CodecError as error:
            if str(error) != self._last_ticket_problem:
                self._last_ticket_problem = str(error)
                logger.warning("Computing prompts here, as their tickets are unreadable: %s", error)
            self._metrics.count_transfer(TransferReport("recomputed"))
            return None


HANDLERS: dict[Role, type[Handler]] = {
    "aggregated": AggregatedHandler,
    "prefill": PrefillHandler,
    "decode": DecodeHandler,
}


async def _relay(chunks: list[Chunk]) -> AsyncIterator[Chunk]:
    for chunk in chunks:
        yield chunk


def _handoff(**params: object) -> Chunk:
    return {"token_ids": [], "finish_reason": "length", "disaggregated_params": params}


def _dynamo_error(request: Request, failure: Failure | None) -> Exception:
    """The frontend migrates a request after `Disconnected` and `EngineShutdown`."""
    if failure is None:
        return Disconnected("the engine cancelled the request")
    match failure.kind:
        case "invalid_request":
            return InvalidArgument(failure.message)
        case "overloaded":
            return HttpError(503, failure.message)
        case "engine_dead":
            return EngineShutdown(failure.message)
        case "protocol" | "internal":
            logger.error("Request %s failed: %s", request.request_id, failure.message)
            if failure.kind == "protocol":
                return Disconnected(failure.message)
            return HttpError(500, failure.message)
