"""The thread on which an engine's images are looked after, so that no step waits for one."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from baton.contract import EncodedImage, Failure, LoadSnapshot, Request, Ticket
from baton.contract.background import Tasks, start_thread
from baton.engines.builtin.vision.cache import Embedding
from baton.engines.builtin.vision.embedder import Embedder, ImagesRefused, LengthCheck
from baton.engines.builtin.vision.embedding_transfer import EmbeddingTransfer
from baton.engines.builtin.vision.results import Embedded, ImagesChanged, Post
from baton.transfer.events import TransferCrashed

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_CLOSE_SECONDS = 5


class ImageService:
    """Its methods return at once, from any thread. What comes of them goes to `post`."""

    def __init__(self, embedder: Embedder, post: Post) -> None:
        self.embedder = embedder
        self._post = post
        self._loop = asyncio.new_event_loop()
        self._transfer: EmbeddingTransfer | None = None
        self._tasks: dict[object, asyncio.Future[None]] = {}
        self._background = Tasks(self._crash)
        self._ticks = 0
        # An error in a callback would otherwise leave a request waiting for its result.
        self._loop.set_exception_handler(self._handle_loop_error)
        self._loop.call_soon(self._tick)
        self._thread = start_thread("images", self._loop.run_forever, self._crash)

    def connect(self, lease_seconds: float, timeout_seconds: float) -> None:
        """Start NIXL, without which embeddings neither come nor go."""
        self._transfer = EmbeddingTransfer(
            self._loop, lease_seconds, timeout_seconds, self._changed
        )

    def submit(self, owner: object, request: Request, check: LengthCheck | None) -> None:
        """One `Embedded` follows, unless cancelled. Its image ticket is released either way."""

        def start() -> None:
            task = self._tasks[owner] = self._background.spawn(self._serve(owner, request, check))
            task.add_done_callback(finish)

        def finish(task: asyncio.Future[None]) -> None:
            if self._tasks.get(owner) is task:
                del self._tasks[owner]
            self.release(request.image_ticket.images if request.image_ticket else ())
            self._changed(None)

        self._call(start)

    def cancel(self, owner: object) -> None:
        def cancel() -> None:
            if owner in self._tasks:
                self._tasks[owner].cancel()

        self._call(cancel)

    def release(self, images: Sequence[EncodedImage]) -> None:
        for lease in {image.lease for image in images}:
            if lease is not None and self._transfer is not None:
                self._transfer.release(lease)

    def clear_cache(self) -> None:
        self._call(self.embedder.cache.clear)

    def progress(self) -> int | None:
        return self.embedder.calls if self.embedder.busy else None

    def thread_progress(self) -> dict[str, int]:
        threads = {"images": self._ticks}
        if (calls := self.progress()) is not None:
            threads["vision tower"] = calls
        return threads if self._transfer is None else threads | self._transfer.thread_progress()

    def add_to(self, load: LoadSnapshot) -> LoadSnapshot:
        totals = load.totals.copy()
        totals["image_fallbacks"] = self.embedder.fallbacks
        open_leases = 0
        if (transfer := self._transfer) is not None:
            totals["expired_leases"] = totals.get("expired_leases", 0) + transfer.expired_leases
            open_leases = transfer.open_leases
        counts = self.embedder.counts.copy()
        return replace(load, totals=totals, images=counts, image_leases=open_leases)

    def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop).result(_CLOSE_SECONDS)
        self._call(self._loop.stop)
        self._thread.join(_CLOSE_SECONDS)
        self.embedder.close(_CLOSE_SECONDS)
        if self._transfer is not None:
            self._transfer.close()
        if not self._thread.is_alive():
            self._loop.close()

    async def _serve(self, owner: object, request: Request, check: LengthCheck | None) -> None:
        ticket: Ticket | None = request.image_ticket
        try:
            embeddings = await self.embedder.embed(request.images, ticket, self._transfer, check)
        except ImagesRefused as error:
            self._post(Embedded(owner, failure=Failure("invalid_request", str(error))))
        except Exception as error:  # the GPU may be out of memory, for one
            logger.exception("The images of request %s could not be encoded", request.request_id)
            self._post(Embedded(owner, failure=Failure("internal", f"encoding failed: {error}")))
        else:
            leased = request.phase == "encode"
            images = (
                self._offer(embeddings) if leased else [embedding.image for embedding in embeddings]
            )
            self._post(
                Embedded(owner, tuple(images), tuple(embedding.rows for embedding in embeddings))
            )

    def _offer(self, embeddings: list[Embedding]) -> list[EncodedImage]:
        distinct = {embedding.image.key: embedding.rows for embedding in embeddings}
        transfer = self._transfer
        leases = {key: transfer.offer(rows) for key, rows in distinct.items()} if transfer else {}
        return [
            replace(embedding.image, lease=leases.get(embedding.image.key))
            for embedding in embeddings
        ]

    async def _cancel_all(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _tick(self) -> None:
        self._ticks += 1
        self._loop.call_later(_TICK_SECONDS, self._tick)

    def _handle_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context and "exception" in context:
            self._crash(context["exception"])
        else:
            loop.default_exception_handler(context)

    def _crash(self, error: BaseException) -> None:
        self._post(TransferCrashed(error, "images"))

    def _changed(self, crash: TransferCrashed | None) -> None:
        self._post(crash or ImagesChanged())

    def _call(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function)
