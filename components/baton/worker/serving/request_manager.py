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
from baton.worker.serving.dynamo_request import Body, RefusedError, image_urls, to_request
from baton.worker.serving.encoder_client import Encoders
from baton.worker.serving.images import fingerprint
from baton.worker.serving.migration_table import Origin, Origins

# Dynamo sends a migrated request again under its old id, and the engine needs a new one.
_serial_numbers = itertools.count()


def engine_request_id(context: Context) -> str:
    return f"{context.id()}.{next(_serial_numbers)}"


class Desk:
    def __init__(
        self,
        client: EngineClient,
        defaults: Sampling,
        origins: Origins,
        max_queued: int,
        media: MediaRules,
        encoders: Encoders | None = None,
    ) -> None:
        self.client = client
        self._defaults = defaults
        self._origins = origins
        self._media = media
        self._encoders = encoders
        self._max_open = client.info.max_batch_size * client.info.data_parallel_size + max_queued
        self._open: set[object] = set()

    async def admit(
        self,
        body: Body,
        context: Context,
        told: Origin | None = None,
        carried_urls: Sequence[str | None] = (),
    ) -> tuple[Request, Origin | None]:
        """Convert and check a request, and load its images. Raise if it is invalid or has no room.

        Also return its original prompt, if the request has been at another worker before. A decode
        worker passes what the prefill worker sent as `told` and `carried_urls`.
        """
        try:
            request = to_request(body, engine_request_id(context), self._defaults)
            urls = image_urls(body)
        except RefusedError as error:
            raise InvalidArgument(str(error)) from None
        # The frontend fills the context when a client sets no limit, but the KV cache may hold less.
        if request.stopping.max_tokens == self.client.info.max_seq_len - len(request.prompt):
            request = replace(request, stopping=replace(request.stopping, max_tokens=None))
        origin = told
        can_migrate = request.sampling.n == 1 and request.sampling.guide is None
        if can_migrate and (origin is None or origin.prompt_tokens == len(request.prompt)):
            origin = self._origins.recall(context.id(), request.prompt) or origin
        resumed = 0 if origin is None else len(request.prompt) - origin.prompt_tokens
        # A full worker still takes a migrated request, and must not fail its health check.
        if not resumed and not request.probe:
            self.check_room()
        urls = [carried or url for url, carried in itertools.zip_longest(urls, carried_urls)]
        images = await self._load(urls, origin) if urls else ()
        if origin is not None and origin.images != fingerprint(images):
            if resumed:
                raise InvalidArgument(
                    "the answer cannot move to another worker: an image's URL has other content now"
                )
            origin = None
        headers = tuple((context.trace_headers() or {}).items())
        request = replace(request, resumed_tokens=resumed, images=images, trace_headers=headers)
        return request, origin

    def check_room(self) -> None:
        if len(self._open) >= self._max_open:
            raise HttpError(503, f"the worker has {len(self._open)} open requests; try again later")

    async def with_embeddings(self, request: Request, context: Context) -> Request:
        """Add an encode worker's ticket. Submit the request next, so that the engine frees it."""
        if not request.images or self._encoders is None or context.is_stopped():
            return request
        with self._counted():
            ticket = await self._encoders.ticket_for(request, context.id())
        return replace(request, image_ticket=ticket)

    def remember(
        self, request: Request, context: Context, origin: Origin | None, cached_tokens: int
    ) -> Origin:
        """Store where the prompt ends, for the worker that the request may migrate to."""
        origin = origin or Origin.of(request, cached_tokens)
        self._origins.note(context.id(), request.prompt, origin)
        return origin

    def forget(self, context: Context) -> None:
        self._origins.forget(context.id())

    @contextlib.contextmanager
    def submitted(self, request: Request, context: Context) -> Iterator[Stream]:
        """Yield the engine's frames. The request is aborted when the block or the client ends."""
        stream = self.client.submit(request)
        self._open.add(stream)

        def close() -> None:
            self._open.discard(stream)
            stream.abort()

        def leave(gone: asyncio.Future[bool]) -> None:
            close()
            # After an encode request, the worker that sent it goes on under the same id.
            if not gone.cancelled() and request.phase != "encode":
                self.forget(context)

        # Dynamo abandons the generator of a client that left, so `finally` alone would come late.
        gone = asyncio.ensure_future(context.async_killed_or_stopped())
        gone.add_done_callback(leave)
        try:
            yield stream
        finally:
            gone.cancel()
            close()

    async def _load(self, urls: Sequence[str], origin: Origin | None) -> tuple[Image, ...]:
        if not self.client.info.takes_images:
            raise InvalidArgument(
                "the request has an image, but this model is served for text only; images need "
                "a vision model and workers with --modality multimodal"
            )
        try:
            with self._counted():
                images = await read_images(urls, self._media)
                is_checked = origin is not None and origin.images == fingerprint(images)
                if not is_checked:  # by an earlier worker
                    await check_images(images, self._media)
        except MediaError as error:
            raise InvalidArgument(str(error)) from None
        return images

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        """Count a request as open while it waits for images, before the engine has it."""
        slot = object()
        self._open.add(slot)
        try:
            yield
        finally:
            self._open.discard(slot)
