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
from baton.worker.origins import Origin, Origins
from baton.worker.requests import Body, RefusedError, to_request

logger = logging.getLogger(__name__)

# Dynamo sends a migrated request again under its old id, and the engine needs a new one.
_serial_numbers = itertools.count()


class Handler(ABC):
    def __init__(
        self,
        client: EngineClient,
        defaults: Sampling,
        metrics: WorkerMetrics,
        origins: Origins,
        max_queued: int,
    ) -> None:
        self._client = client
        self._defaults = defaults
        self._metrics = metrics
        self._origins = origins
        self._max_open = client.info.max_batch_size * client.info.data_parallel_size + max_queued
        self._open: set[Stream] = set()

    async def generate(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        """Dynamo passes the second argument only if it is named `context`."""
        if ROUTE_CHECK in (body.get("annotations") or ()):
            yield self._route_check_answer()
            return
        try:
            async for chunk in self._answer(body, context):
                yield chunk
        except (InvalidArgument, HttpError):  # these are not migrated
            self._origins.forget(context.id())
            raise
        except DynamoException:
            raise
        except Exception as error:  # Dynamo would blame the client for a ValueError or TypeError
            logger.exception("Request %s failed", context.id())
            raise HttpError(500, str(error)) from None

    @abstractmethod
    def _answer(self, body: Body, context: Context) -> AsyncIterator[Chunk]: ...

    def _route_check_answer(self) -> Chunk:
        return {"token_ids": [], "finish_reason": "stop"}

    def _admit(
        self, body: Body, context: Context, origin: Origin | None = None
    ) -> tuple[Request, Origin | None]:
        """The engine's request, and its origin if it has been at another worker before."""
        try:
            request = to_request(body, f"{context.id()}.{next(_serial_numbers)}", self._defaults)
        except RefusedError as error:
            raise InvalidArgument(str(error)) from None
        can_migrate = request.sampling.n == 1 and request.sampling.guide is None
        if can_migrate and (origin is None or origin.prompt_tokens == len(request.prompt)):
            origin = self._origins.recall(context.id(), request.prompt) or origin
        resumed = 0 if origin is None else len(request.prompt) - origin.prompt_tokens
        # An answer that has begun is never turned away, and a full worker is not a sick one.
        if len(self._open) >= self._max_open and not resumed and not request.probe:
            raise HttpError(503, f"the worker has {len(self._open)} open requests; try again later")
        return replace(request, resumed_tokens=resumed), origin

    def _remember(
        self, request: Request, context: Context, origin: Origin | None, cached_tokens: int
    ) -> Origin:
        origin = origin or Origin(len(request.prompt), cached_tokens)
        self._origins.note(context.id(), request.prompt, origin)
        return origin

    @contextlib.contextmanager
    def _submitted(self, request: Request, context: Context) -> Iterator[Stream]:
        stream = self._client.submit(request)
        self._open.add(stream)

        def close() -> None:
            self._open.discard(stream)
            stream.abort()

        def leave(gone: asyncio.Future[bool]) -> None:
            close()
            if not gone.cancelled():
                self._origins.forget(context.id())

        # Dynamo abandons the generator of a client that left, so `finally` alone would come late.
        gone = asyncio.ensure_future(context.async_killed_or_stopped())
        gone.add_done_callback(leave)
        try:
            yield stream
        finally:
            gone.cancel()
            close()

    async def _stream(
        self, request: Request, origin: Origin | None, context: Context
    ) -> AsyncIterator[Chunk]:
        writer = None
        with self._submitted(request, context) as stream:
            async for frame in stream:
                if isinstance(frame, Tokens):
                    if writer is None:
                        origin = self._remember(request, context, origin, frame.cached_tokens)
                        writer = ChunkWriter(origin, request.resumed_tokens)
                    yield writer.chunk(frame.choice, frame.token_ids, frame.logprobs, frame.finish)
                elif frame.reason in ("cancelled", "error") and not context.is_stopped():
                    raise _dynamo_error(request, frame.failure)
        self._origins.forget(context.id())


class AggregatedHandler(Handler):
    def _answer(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        return self._stream(*self._admit(body, context), context)


class PrefillHandler(Handler):
    """Answers with one chunk, whose `disaggregated_params` the frontend gives to decode."""

    def _route_check_answer(self) -> Chunk:
        return _handoff()

    async def _answer(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        request, origin = self._admit(body, context)
        if not request.probe:  # a canary is answered here, and so takes no lease
            # The frontend has replaced the client's max_tokens with 1.
            stopping = replace(request.stopping, max_tokens=None)
            request = replace(request, phase="prefill", stopping=stopping)
        with self._submitted(request, context) as stream:
            response = await assemble(stream)
        if response.reason in ("cancelled", "error"):
            raise _dynamo_error(request, response.failure)
        if response.ticket is not None:
            origin = self._remember(request, context, origin, response.cached_tokens)
            # Decode may be on another host, with origins of its own.
            yield _handoff(ticket=ticket_to_text(response.ticket), origin=list(origin))
            return
        # The frontend would pass on only one chunk of ours, so decode relays a whole answer.
        origin = origin or Origin(len(request.prompt), response.cached_tokens)
        writer = ChunkWriter(origin, request.resumed_tokens)
        yield _handoff(
            answer=[
                writer.chunk(choice.index, choice.token_ids, choice.logprobs, choice.finish)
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
        if handoff is None or (ticket := self._read_ticket(handoff)) is None:
            return self._stream(*self._admit(body, context), context)
        try:
            told = Origin(*handoff["origin"]) if "origin" in handoff else None
            request, origin = self._admit(body, context, told)
        except Exception:
            self._client.release(ticket)
            raise
        return self._stream(replace(request, phase="decode", ticket=ticket), origin, context)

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
            return Disconnected(failure.message)
        case "engine_dead":
            return EngineShutdown(failure.message)
        case "protocol" | "internal":
            logger.error("Request %s failed: %s", request.request_id, failure.message)
            if failure.kind == "protocol":
                return Disconnected(failure.message)
            return HttpError(500, failure.message)
