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
from typing import ClassVar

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
from baton.runtime.gateway_link import CHAT_KIND, REFUSED_BY, SEED
from baton.runtime.prompt_data import ECHO
from baton.runtime.route_check import ROUTE_CHECK
from baton.settings.worker import Role
from baton.worker.metrics.prometheus import WorkerMetrics
from baton.worker.serving.dynamo_output import DynamoOutput, OutputBuilder
from baton.worker.serving.dynamo_request import (
    HEALTH_CHECK,
    DynamoRequest,
    has_annotation,
    image_urls,
)
from baton.worker.serving.encoder_client import KEEP_ALIVE_SECONDS
from baton.worker.serving.images import forwarded_urls, hash_images
from baton.worker.serving.migration_table import OriginalPrompt
from baton.worker.serving.model_describer import ModelDescriber
from baton.worker.serving.prompt_describer import PromptDescriber
from baton.worker.serving.request_manager import (
    AlreadyAnsweredError,
    RequestManager,
    engine_request_id,
    refuse_if_answered,
)

logger = logging.getLogger(__name__)


class Handler(ABC):
    role: ClassVar[Role]

    def __init__(
        self,
        requests: RequestManager,
        metrics: WorkerMetrics,
        prompts: PromptDescriber,
        model: ModelDescriber | None = None,
    ) -> None:
        self.last_arrival = 0.0  # on the monotonic clock
        self.num_starting = 0  # requests that do not stream yet; on prefill, all open ones
        self._requests = requests
        self._metrics = metrics
        self._prompts = prompts
        self._model = model

    async def generate(self, body: DynamoRequest, context: Context) -> AsyncIterator[DynamoOutput]:
        """Dynamo calls this for each request. It passes `context` only to an argument so named."""
        if has_annotation(body, ROUTE_CHECK):  # no engine sees it
            yield await self._route_check_output(body)
            return
        try:
            async for output in await self._start_and_track(body, context):
                # As in vLLM, `stop_reason` stays empty when the model's only EOS token ended it.
                if "stop_reason" in output and [output["stop_reason"]] == body.get("eos_token_ids"):
                    del output["stop_reason"]
                yield output
        except AlreadyAnsweredError:  # the record stays, since Dynamo may retry once more
            for output in self._empty_answer():
                yield output
        except (InvalidArgument, HttpError) as error:  # these are not migrated
            self._requests.forget_prompt(context)
            if isinstance(error, InvalidArgument) and SEED in context.metadata:  # a gateway's
                raise InvalidArgument(f"{error}{REFUSED_BY.format(self.role)}") from None
            raise
        except DynamoException:
            raise
        except Exception as error:  # Dynamo would blame the client for a ValueError or TypeError
            logger.exception("Request %s failed", context.id())
            raise HttpError(500, str(error)) from None

    async def _start_and_track(
        self, body: DynamoRequest, context: Context
    ) -> AsyncIterator[DynamoOutput]:
        if not body.get(HEALTH_CHECK):
            self.last_arrival = time.monotonic()
        self.num_starting += 1
        try:
            return await self._start(body, context)
        finally:
            self.num_starting -= 1

    @abstractmethod
    async def _start(self, body: DynamoRequest, context: Context) -> AsyncIterator[DynamoOutput]:
        """Admit the request, and return its outputs as a stream."""

    async def _route_check_output(self, body: DynamoRequest) -> DynamoOutput:
        output: DynamoOutput = {"token_ids": [], "finish_reason": "stop"}
        if self._model is not None and (data := await self._model.engine_data(body)):
            output["engine_data"] = data
        return output

    def _check_tokenizer(self, context: Context) -> None:
        """Not on prefill, since the frontend uses the tokenizer of the workers that answer."""
        if self._model is not None:
            self._model.check_tokenizer(context)

    def _empty_answer(self) -> list[DynamoOutput]:
        return []

    async def _stream(
        self,
        request: Request,
        original: OriginalPrompt | None,
        body: DynamoRequest,
        context: Context,
    ) -> AsyncIterator[DynamoOutput]:
        """Submit the request to the engine, and convert its frames as they come."""
        if request.ticket is None:
            request = await self._requests.fetch_embeddings(request, context)
        builder, echo, num_tokens = None, has_annotation(body, ECHO), 0
        # An output costs far more than a token, so a worker that lags sends fewer of them.
        join = self._requests.token_join(request, body)
        editor = self._requests.parser_aids.editor(request, body, context.metadata.get(CHAT_KIND))
        with self._requests.submit(request, context) as stream:
            async for frame in stream:
                if isinstance(frame, Tokens):
                    if builder is None:
                        original = self._requests.record_prompt(
                            request, context, original, frame.cached_tokens
                        )
                        data = await self._prompts.describe(request, frame.prompt_logprobs, echo)
                        builder = OutputBuilder(request, original, frame.added_tokens, data)
                    elif join:
                        frame = join(stream, frame)
                    num_tokens += len(frame.token_ids)
                    output = builder.build(frame.choice, frame)
                    for each in editor.edited(output) if editor else (output,):
                        yield each
                elif frame.reason in ("cancelled", "error") and not context.is_stopped():
                    prefill_id = (body.get("routing") or {}).get("prefill_worker_id")
                    raise _dynamo_error(request, frame.failure, prefill_id)
        if original is not None:
            self._requests.record_answer(request, context, original, num_tokens)


class AggregatedHandler(Handler):
    role = "aggregated"

    async def _start(self, body: DynamoRequest, context: Context) -> AsyncIterator[DynamoOutput]:
        self._check_tokenizer(context)
        request, original = await self._requests.admit(body, context)
        return self._stream(request, original, body, context)


class PrefillHandler(Handler):
    """Answers with one output, whose `disaggregated_params` the frontend gives to decode."""

    role = "prefill"

    async def _route_check_output(self, body: DynamoRequest) -> DynamoOutput:
        return _prefill_output()

    def _empty_answer(self) -> list[DynamoOutput]:
        return [_prefill_output(answer=[])]

    async def _start(self, body: DynamoRequest, context: Context) -> AsyncIterator[DynamoOutput]:
        return _as_stream([await self._prefill(body, context)])

    async def _prefill(self, body: DynamoRequest, context: Context) -> DynamoOutput:
        request, original = await self._requests.admit(body, context)
        if not request.probe:  # a health check runs unsplit, so that it leaves no blocks held
            # The frontend has replaced the client's max_tokens with 1.
            stopping = replace(request.stopping, max_tokens=None)
            request = replace(request, phase="prefill", stopping=stopping)
        request = await self._requests.fetch_embeddings(request, context)
        with self._requests.submit(request, context) as stream:
            response = await assemble(stream)
        if response.reason in ("cancelled", "error"):
            raise _dynamo_error(request, response.failure)
        if response.ticket is not None:
            original = self._requests.record_prompt(
                request, context, original, response.cached_tokens
            )
            return _prefill_output(
                ticket=ticket_to_text(response.ticket),
                origin=list(original),  # decode on another host has another migration table
                image_urls=forwarded_urls(image_urls(body), request.images),
            )
        # The answer is already whole. The frontend reads only one output here, so decode relays it.
        original = original or OriginalPrompt.of(request, response.cached_tokens)
        self._requests.record_answer(request, context, original, num_tokens=1)
        logprobs = response.choices[0].prompt_logprobs
        data = await self._prompts.describe(request, logprobs, has_annotation(body, ECHO))
        builder = OutputBuilder(request, original, response.added_tokens, data)
        return _prefill_output(
            answer=[builder.build(choice.index, choice) for choice in response.choices]
        )


class DecodeHandler(Handler):
    """Continues from prefill's ticket, and computes the prompt itself when there is none."""

    role = "decode"

    def __init__(
        self,
        requests: RequestManager,
        metrics: WorkerMetrics,
        prompts: PromptDescriber,
        model: ModelDescriber | None = None,
    ) -> None:
        super().__init__(requests, metrics, prompts, model)
        self._causes = CauseLog(logger, "Computing prompts here, as %s")

    async def _start(self, body: DynamoRequest, context: Context) -> AsyncIterator[DynamoOutput]:
        params = (body.get("prefill_result") or {}).get("disaggregated_params")
        if isinstance(params, dict) and "answer" in params:  # the answer ended on prefill
            self._check_tokenizer(context)
            refuse_if_answered(body)
            return _as_stream(params["answer"])
        if params is None or (ticket := self._read_ticket(params)) is None:
            self._check_tokenizer(context)
            request, original = await self._requests.admit(body, context)
            return self._stream(request, original, body, context)
        try:
            self._check_tokenizer(context)
            from_prefill = OriginalPrompt(*params["origin"]) if "origin" in params else None
            forwarded = params.get("image_urls", ())
            request, original = await self._requests.admit(body, context, from_prefill, forwarded)
        except BaseException:
            self._requests.client.release(ticket)
            raise
        if from_prefill is None or from_prefill.images_hash == hash_images(request.images):
            request = replace(request, phase="decode", ticket=ticket)
            return self._stream(request, original, body, context)
        self._requests.client.release(ticket)
        self._count_recompute("an image's URL had other content for the prefill worker")
        return self._stream(request, original, body, context)

    def _read_ticket(self, params: object) -> Ticket | None:
        try:
            if not isinstance(params, dict) or not isinstance(params.get("ticket"), str):
                raise CodecError("the prefill worker sent none; is it a Baton worker?")
            return ticket_from_text(params["ticket"])
        except CodecError as error:
            self._count_recompute(f"their tickets are unreadable: {error}")
            return None

    def _count_recompute(self, cause: str) -> None:
        self._causes.note(cause)
        self._metrics.count_transfer(TransferReport("recomputed"))


class EncodeHandler(Handler):
    """Answers `EncoderClient`: empty outputs while it works, and then a ticket or a failure."""

    role = "encode"

    async def _start(self, body: DynamoRequest, context: Context) -> AsyncIterator[DynamoOutput]:
        images = tuple(image_of(base64.b64decode(text)) for text in body.get("images", ()))
        probe = bool(body.get(HEALTH_CHECK))
        if not probe:
            self._requests.check_capacity(context)
        request_id, prompt = engine_request_id(context), tuple(body.get("token_ids", ()))
        request = Request(request_id, prompt, phase="encode", images=images, probe=probe)
        return self._encode(request, context)

    async def _encode(self, request: Request, context: Context) -> AsyncIterator[DynamoOutput]:
        with self._requests.submit(request, context) as stream:
            assembling = asyncio.ensure_future(assemble(stream))
            while not await is_done_within(assembling, KEEP_ALIVE_SECONDS):
                yield {}
        response = assembling.result()
        if response.ticket is not None:
            yield {"ticket": ticket_to_text(response.ticket)}
        elif response.failure is not None and response.failure.kind == "invalid_request":
            yield {"failure": response.failure.message}
        elif response.reason != "stop":
            raise _dynamo_error(request, response.failure)


HANDLERS: dict[Role, type[Handler]] = {
    kind.role: kind for kind in (AggregatedHandler, PrefillHandler, DecodeHandler, EncodeHandler)
}


async def _as_stream(outputs: list[DynamoOutput]) -> AsyncIterator[DynamoOutput]:
    for output in outputs:
        yield output


def _prefill_output(**params: object) -> DynamoOutput:
    return {"token_ids": [], "finish_reason": "length", "disaggregated_params": params}


def _dynamo_error(
    request: Request, failure: Failure | None, prefill_id: int | None = None
) -> Exception:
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
            # The prefill worker served its part, and so has logged nothing.
            after = (
                f" after prefill on worker {prefill_id}" if prefill_id and request.ticket else ""
            )
            logger.error("Request %s failed%s: %s", request.request_id, after, failure.message)
            if failure.kind == "protocol":
                return Disconnected(failure.message)
            return HttpError(500, failure.message)
