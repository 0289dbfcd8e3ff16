"""One handler for each role: it turns a request from Dynamo into a stream of outputs.

The engine answers in frames: `Tokens` for each step, and then one `End`. A ticket, like vLLM's
`kv_transfer_params`, tells a decode worker where to read the KV cache that prefill computed.
"""

import asyncio
import base64
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from dynamo.llm.exceptions import (
    Disconnected,
    DynamoException,
    EngineShutdown,
    HttpError,
    InvalidArgument,
)
from dynamo.runtime import Context
from msgspec.structs import replace

from baton.cause_log import CauseLog
from baton.concurrency import is_done_within
from baton.contract import (
    CodecError,
    Failure,
    Request,
    Ticket,
    Tokens,
    TransferReport,
    assemble,
    ticket_from_text,
    ticket_to_text,
)
from baton.media.loader import image_of
from baton.runtime.route_check import ROUTE_CHECK
from baton.settings.worker import Role
from baton.worker.metrics.prometheus import WorkerMetrics
from baton.worker.serving.dynamo_output import Chunk, ChunkWriter
from baton.worker.serving.dynamo_request import HEALTH_CHECK, Body, image_urls
from baton.worker.serving.encoder_client import SIGN_OF_LIFE_SECONDS
from baton.worker.serving.images import carried_urls, fingerprint
from baton.worker.serving.migration_table import Origin
from baton.worker.serving.request_manager import Desk, engine_request_id

logger = logging.getLogger(__name__)


class Handler(ABC):
    def __init__(self, desk: Desk, metrics: WorkerMetrics) -> None:
        self.last_arrival = 0.0  # on the monotonic clock
        self.preparing = 0  # requests that do not stream yet; on prefill, all open ones
        self._desk = desk
        self._metrics = metrics

    async def generate(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        """Dynamo calls this for each request. It passes `context` only to an argument so named."""
        if ROUTE_CHECK in (body.get("annotations") or ()):
            yield self._route_check_answer()
            return
        try:
            async for chunk in await self._prepare(body, context):
                # As in vLLM, `stop_reason` stays empty when the model's only EOS token ended it.
                if "stop_reason" in chunk and [chunk["stop_reason"]] == body.get("eos_token_ids"):
                    del chunk["stop_reason"]
                yield chunk
        except (InvalidArgument, HttpError):  # these are not migrated
            self._desk.forget(context)
            raise
        except DynamoException:
            raise
        except Exception as error:  # Dynamo would blame the client for a ValueError or TypeError
            logger.exception("Request %s failed", context.id())
            raise HttpError(500, str(error)) from None

    async def _prepare(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        if not body.get(HEALTH_CHECK):
            self.last_arrival = time.monotonic()
        self.preparing += 1
        try:
            return await self._answer(body, context)
        finally:
            self.preparing -= 1

    @abstractmethod
    async def _answer(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        """Admit the request, and return its outputs as a stream."""

    def _route_check_answer(self) -> Chunk:
        return {"token_ids": [], "finish_reason": "stop"}

    async def _stream(
        self, request: Request, origin: Origin | None, context: Context
    ) -> AsyncIterator[Chunk]:
        """Submit the request to the engine, and convert its frames as they come."""
        if request.ticket is None:
            request = await self._desk.with_embeddings(request, context)
        writer = None
        with self._desk.submitted(request, context) as stream:
            async for frame in stream:
                if isinstance(frame, Tokens):
                    if writer is None:
                        origin = self._desk.remember(request, context, origin, frame.cached_tokens)
                        writer = ChunkWriter(request, origin, frame.added_tokens)
                    yield writer.build(frame.choice, frame)
                elif frame.reason in ("cancelled", "error") and not context.is_stopped():
                    raise _dynamo_error(request, frame.failure)
        self._desk.forget(context)


class AggregatedHandler(Handler):
    async def _answer(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        request, origin = await self._desk.admit(body, context)
        return self._stream(request, origin, context)


class PrefillHandler(Handler):
    """Answers with one output, whose `disaggregated_params` the frontend gives to decode."""

    def _route_check_answer(self) -> Chunk:
        return _handoff()

    async def _answer(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        return _relay([await self._prefill(body, context)])

    async def _prefill(self, body: Body, context: Context) -> Chunk:
        request, origin = await self._desk.admit(body, context)
        if not request.probe:  # a health check runs unsplit, so that it leaves no blocks held
            # The frontend has replaced the client's max_tokens with 1.
            stopping = replace(request.stopping, max_tokens=None)
            request = replace(request, phase="prefill", stopping=stopping)
        request = await self._desk.with_embeddings(request, context)
        with self._desk.submitted(request, context) as stream:
            response = await assemble(stream)
        if response.reason in ("cancelled", "error"):
            raise _dynamo_error(request, response.failure)
        if response.ticket is not None:
            origin = self._desk.remember(request, context, origin, response.cached_tokens)
            return _handoff(
                ticket=ticket_to_text(response.ticket),
                origin=list(origin),  # decode on another host has another migration table
                image_urls=carried_urls(image_urls(body), request.images),
            )
        # The answer is already whole. The frontend reads only one output here, so decode relays it.
        origin = origin or Origin.of(request, response.cached_tokens)
        writer = ChunkWriter(request, origin, response.added_tokens)
        return _handoff(answer=[writer.build(choice.index, choice) for choice in response.choices])


class DecodeHandler(Handler):
    """Continues from prefill's ticket, and computes the prompt itself when there is none."""

    def __init__(self, desk: Desk, metrics: WorkerMetrics) -> None:
        super().__init__(desk, metrics)
        self._causes = CauseLog(logger, "Computing prompts here, as %s")

    async def _answer(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        handoff = (body.get("prefill_result") or {}).get("disaggregated_params")
        if isinstance(handoff, dict) and "answer" in handoff:
            return _relay(handoff["answer"])
        ticket = None if handoff is None else self._read_ticket(handoff)
        if handoff is None or ticket is None:
            request, origin = await self._desk.admit(body, context)
            return self._stream(request, origin, context)
        try:
            told = Origin(*handoff["origin"]) if "origin" in handoff else None
            carried = handoff.get("image_urls", ())
            request, origin = await self._desk.admit(body, context, told, carried)
        except BaseException:
            self._desk.client.release(ticket)
            raise
        if told is None or told.images == fingerprint(request.images):
            return self._stream(replace(request, phase="decode", ticket=ticket), origin, context)
        self._desk.client.release(ticket)
        self._count_recompute("an image's URL had other content for the prefill worker")
        return self._stream(request, origin, context)

    def _read_ticket(self, handoff: object) -> Ticket | None:
        try:
            if not isinstance(handoff, dict) or not isinstance(handoff.get("ticket"), str):
                raise CodecError("the prefill worker sent none; is it a Baton worker?")
            return ticket_from_text(handoff["ticket"])
        except CodecError as error:
            self._count_recompute(f"their tickets are unreadable: {error}")
            return None

    def _count_recompute(self, cause: str) -> None:
        self._causes.note(cause)
        self._metrics.count_transfer(TransferReport("recomputed"))


class EncodeHandler(Handler):
    """Answers `Encoders`: empty outputs while it works, and then a ticket or a failure."""

    async def _answer(self, body: Body, context: Context) -> AsyncIterator[Chunk]:
        images = tuple(image_of(base64.b64decode(text)) for text in body.get("images", ()))
        probe = bool(body.get(HEALTH_CHECK))
        if not probe:
            self._desk.check_room()
        request_id, prompt = engine_request_id(context), tuple(body.get("token_ids", ()))
        request = Request(request_id, prompt, phase="encode", images=images, probe=probe)
        return self._encode(request, context)

    async def _encode(self, request: Request, context: Context) -> AsyncIterator[Chunk]:
        with self._desk.submitted(request, context) as stream:
            ending = asyncio.ensure_future(assemble(stream))
            while not await is_done_within(ending, SIGN_OF_LIFE_SECONDS):
                yield {}
        response = ending.result()
        if response.ticket is not None:
            yield {"ticket": ticket_to_text(response.ticket)}
        elif response.failure is not None and response.failure.kind == "invalid_request":
            yield {"failure": response.failure.message}
        elif response.reason != "stop":
            raise _dynamo_error(request, response.failure)


HANDLERS: dict[Role, type[Handler]] = {
    "aggregated": AggregatedHandler,
    "prefill": PrefillHandler,
    "decode": DecodeHandler,
    "encode": EncodeHandler,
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
