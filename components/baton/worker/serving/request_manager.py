"""Admits a worker's requests and submits them to its engine. All of its roles share this."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator, Sequence

from dynamo.llm.exceptions import HttpError, InvalidArgument
from dynamo.runtime import Context
from msgspec.structs import replace

from baton.contract import EngineClient, Image, Request, Sampling, Stream
from baton.media.loader import check_images, read_images
from baton.media.rules import MediaError, MediaRules
from baton.pretrained.chat_template import NO_TEMPLATE
from baton.runtime.gateway_link import (
    QUEUE_FULL_MESSAGE,
    QUEUE_FULL_STATUS,
    SEED,
    TEXT_ONLY_MESSAGE,
)
from baton.worker.parsers import Parsers
from baton.worker.serving.dynamo_request import (
    DynamoRequest,
    RefusedError,
    image_urls,
    to_request,
    with_spare_seed,
    without_impossible_ends,
)
from baton.worker.serving.encoder_client import EncoderClient
from baton.worker.serving.images import hash_images
from baton.worker.serving.migration_table import MigrationTable, OriginalPrompt
from baton.worker.serving.parsing.aids import Join, ParserAids

# Dynamo sends a migrated request again under its old id, and the engine needs a new one.
_serial_numbers = itertools.count()


def engine_request_id(context: Context) -> str:
    return f"{context.id()}.{next(_serial_numbers)}"


class AlreadyAnsweredError(Exception):
    """The request is a retry of one whose worker was lost after the answer's last token."""


def refuse_if_answered(body: DynamoRequest) -> None:
    """The frontend takes no `max_tokens` of 0 from a client, but counts it down in a retry."""
    if (body.get("stop_conditions") or {}).get("max_tokens") == 0:
        raise AlreadyAnsweredError


class RequestManager:
    def __init__(
        self,
        client: EngineClient,
        defaults: Sampling,
        migrations: MigrationTable,
        max_queued: int,
        media_rules: MediaRules,
        encoder_client: EncoderClient | None = None,
        stand_by_prompt: tuple[int, ...] | None = None,
        parser_aids: ParserAids | None = None,
    ) -> None:
        self.client = client
        self.parser_aids = parser_aids or ParserAids(Parsers(), None)
        self._stand_by_prompt = stand_by_prompt  # a chat's, if the model has no template
        self._defaults = defaults
        self._migrations = migrations
        self._media_rules = media_rules
        self._encoder_client = encoder_client
        self._max_open = client.info.max_batch_size * client.info.data_parallel_size + max_queued
        self._open: set[object] = set()

    def token_join(self, request: Request, body: DynamoRequest) -> Join | None:
        """How one output may hold several tokens, so that the answer stays the same.

        The frontend would count the tokens that follow a stop string in the same output. It reads a
        guided tool call even if it has no parser.
        """
        has_stop_strings = (body.get("stop_conditions") or {}).get("stop")
        return None if has_stop_strings or request.sampling.guide else self.parser_aids.join()

    async def admit(
        self,
        body: DynamoRequest,
        context: Context,
        from_prefill: OriginalPrompt | None = None,
        forwarded_urls: Sequence[str | None] = (),
    ) -> tuple[Request, OriginalPrompt | None]:
        """Convert and check a request, and load its images. Raise if it is invalid or has no room.

        Also return its original prompt, if the request has been at another worker before. A decode
        worker passes what the prefill worker sent as `from_prefill` and `forwarded_urls`.
        """
        refuse_if_answered(body)
        try:
            request = to_request(body, engine_request_id(context), self._defaults)
            urls = image_urls(body)
        except RefusedError as error:
            raise InvalidArgument(str(error)) from None
        if request.prompt == self._stand_by_prompt:
            raise InvalidArgument(NO_TEMPLATE)
        request = without_impossible_ends(request, body, self.client.info.vocab_size)
        # On other engines a seed repeats nothing, and may have a cost.
        if self.client.info.numerics_mode == "exact":
            request = with_spare_seed(request, context.metadata.get(SEED), context.id())
        # This is the frontend's max_tokens for a client that set none. The KV cache may hold less.
        if request.stopping.max_tokens == self.client.info.max_seq_len - len(request.prompt):
            request = replace(request, stopping=replace(request.stopping, max_tokens=None))
        original = from_prefill
        can_migrate = request.sampling.n == 1 and request.sampling.guide is None
        if can_migrate and (original is None or original.prompt_tokens == len(request.prompt)):
            original = self._migrations.get(context.id(), request.prompt) or original
        # Dynamo migrates a request by appending its output so far to the prompt.
        resumed_tokens = 0 if original is None else len(request.prompt) - original.prompt_tokens
        if resumed_tokens and self._has_ended(request):
            raise AlreadyAnsweredError
        # A full worker still takes a migrated request, and must not fail its health check.
        if not resumed_tokens and not request.probe:
            self.check_capacity(context)
        urls = [forwarded or url for url, forwarded in itertools.zip_longest(urls, forwarded_urls)]
        images = await self._load_images(urls, original) if urls else ()
        if original is not None and original.images_hash != hash_images(images):
            if resumed_tokens:
                raise InvalidArgument(
                    "the answer cannot move to another worker: an image's URL has other content now"
                )
            original = None
        headers = tuple((context.trace_headers() or {}).items())
        request = replace(
            request, resumed_tokens=resumed_tokens, images=images, trace_headers=headers
        )
        return request, original

    def check_capacity(self, context: Context) -> None:
        if len(self._open) >= self._max_open:
            status = QUEUE_FULL_STATUS if SEED in context.metadata else 503
            raise HttpError(status, QUEUE_FULL_MESSAGE)

    async def fetch_embeddings(self, request: Request, context: Context) -> Request:
        """Add an encode worker's ticket. Submit the request next, so that the engine frees it."""
        if not request.images or self._encoder_client is None or context.is_stopped():
            return request
        with self._count_as_open():
            ticket = await self._encoder_client.ticket_for(request, context.id())
        return replace(request, image_ticket=ticket)

    def record_prompt(
        self,
        request: Request,
        context: Context,
        original: OriginalPrompt | None,
        cached_tokens: int,
    ) -> OriginalPrompt:
        """Store where the prompt ends, for the worker that the request may migrate to."""
        original = original or OriginalPrompt.of(request, cached_tokens)
        self._migrations.put(context.id(), request.prompt, original)
        return original

    def record_answer(
        self, request: Request, context: Context, original: OriginalPrompt, num_tokens: int
    ) -> None:
        """Store that the answer is whole, with this worker's `num_tokens`."""
        final_length = len(request.prompt) + num_tokens
        self._migrations.put(context.id(), request.prompt, original, final_length)

    def forget_prompt(self, context: Context) -> None:
        self._migrations.delete(context.id())

    @contextlib.contextmanager
    def submit(self, request: Request, context: Context) -> Iterator[Stream]:
        """Yield the engine's frames. The request is aborted when the block or the client ends."""
        stream = self.client.submit(request)
        self._open.add(stream)

        def close() -> None:
            self._open.discard(stream)
            stream.abort()

        def on_disconnect(disconnected: asyncio.Future[bool]) -> None:
            close()
            # After an encode request, the worker that sent it goes on under the same id.
            if not disconnected.cancelled() and request.phase != "encode":
                self.forget_prompt(context)

        # Dynamo abandons the generator of a client that left, so `finally` alone would come late.
        disconnected = asyncio.ensure_future(context.async_killed_or_stopped())
        disconnected.add_done_callback(on_disconnect)
        try:
            yield stream
        finally:
            disconnected.cancel()
            close()

    def _has_ended(self, resumed: Request) -> bool:
        """Whether the answer so far ends with a stop token, or fills the context."""
        is_full = len(resumed.prompt) == self.client.info.max_seq_len
        return is_full or resumed.prompt[-1] in resumed.stopping.stop_token_ids

    async def _load_images(
        self, urls: Sequence[str], original: OriginalPrompt | None
    ) -> tuple[Image, ...]:
        if not self.client.info.takes_images:
            raise InvalidArgument(TEXT_ONLY_MESSAGE)
        try:
            with self._count_as_open():
                images = await read_images(urls, self._media_rules)
                is_checked = original is not None and original.images_hash == hash_images(images)
                if not is_checked:  # by an earlier worker
                    await check_images(images, self._media_rules)
        except MediaError as error:
            raise InvalidArgument(str(error)) from None
        return images

    @contextlib.contextmanager
    def _count_as_open(self) -> Iterator[None]:
        """Count a request as open while it waits for images, before the engine has it."""
        slot = object()
        self._open.add(slot)
        try:
            yield
        finally:
            self._open.discard(slot)
