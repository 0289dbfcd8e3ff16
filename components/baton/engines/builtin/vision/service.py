"""The thread on which an engine's images are looked after, so that no step waits for one."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from baton.contract import EncodedImage, Failure, LoadSnapshot, Request, Ticket
from baton.engines.builtin.vision.cache import Embedding
from baton.engines.builtin.vision.embedder import Embedder, ImagesRefused, LengthCheck
from baton.engines.builtin.vision.exchange import Exchange
from baton.engines.builtin.vision.results import Embedded, ImagesChanged, Post
from baton.transfer.events import TransferCrashed

logger = logging.getLogger(__name__)


class ImageService:
    """Its methods return at once, from any thread. What comes of them goes to `post`."""

    def __init__(self, embedder: Embedder, post: Post) -> None:
        self.embedder = embedder
        self._post = post
        self._loop = asyncio.new_event_loop()
        self._exchange: Exchange | None = None
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self._thread = threading.Thread(target=self._loop.run_forever, name="images", daemon=True)
        self._thread.start()

    def connect(self, lease_seconds: float, timeout_seconds: float) -> None:
        """Start NIXL, without which embeddings neither come nor go."""
        self._exchange = Exchange(self._loop, lease_seconds, timeout_seconds, self._changed)

    def order(self, owner: object, request: Request, check: LengthCheck) -> None:
        """One `Embedded` follows, unless cancelled. Its image ticket is released either way."""

        def start() -> None:
            task = self._tasks[owner] = self._loop.create_task(self._serve(owner, request, check))
            task.add_done_callback(finish)

        def finish(task: asyncio.Task[None]) -> None:
            if self._tasks.get(owner) is task:
                del self._tasks[owner]
            self.release(request.image_ticket.images if request.image_ticket else ())
            self._changed(None)

        self._call(start)

    def cancel(self, owner: object) -> None:
        self._call(lambda: owner in self._tasks and self._tasks[owner].cancel())

    def release(self, images: Sequence[EncodedImage]) -> None:
        for lease in {image.lease for image in images}:
            if lease is not None and self._exchange is not None:
                self._exchange.release(lease)

    def clear_cache(self) -> None:
        self._call(self.embedder.cache.clear)

    def progress(self) -> int | None:
        return self.embedder.calls if self.embedder.busy else None

    def add_to(self, load: LoadSnapshot) -> LoadSnapshot:
        totals = load.totals.copy()
        totals["image_fallbacks"] = self.embedder.fallbacks
        open_leases = 0
        if (exchange := self._exchange) is not None:
            totals["expired_leases"] = totals.get("expired_leases", 0) + exchange.expired_leases
            open_leases = exchange.open_leases
        counts = self.embedder.counts.copy()
        return replace(load, totals=totals, images=counts, image_leases=open_leases)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop).result()
        self._call(self._loop.stop)
        self._thread.join()
        self.embedder.close()
        if self._exchange is not None:
            self._exchange.close()
        self._loop.close()

    async def _serve(self, owner: object, request: Request, check: LengthCheck) -> None:
        ticket: Ticket | None = request.image_ticket
        try:
            embeddings = await self.embedder.embed(request.images, ticket, self._exchange, check)
        except ImagesRefused as error:
            self._post(Embedded(owner, failure=Failure("invalid_request", str(error))))
        except Exception as error:  # the GPU may be out of memory, for one
            logger.exception("The images of request %s could not be encoded", request.request_id)
            self._post(Embedded(owner, failure=Failure("internal", f"encoding failed: {error}")))
        else:
            leased = request.phase == "encode"
            images = self._offer(embeddings) if leased else [each.image for each in embeddings]
            self._post(Embedded(owner, tuple(images), tuple(each.rows for each in embeddings)))

    def _offer(self, embeddings: list[Embedding]) -> list[EncodedImage]:
        distinct = {each.image.key: each.rows for each in embeddings}
        exchange = self._exchange
        leases = {key: exchange.offer(rows) for key, rows in distinct.items()} if exchange else {}
        return [replace(each.image, lease=leases.get(each.image.key)) for each in embeddings]

    async def _cancel_all(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _changed(self, crash: TransferCrashed | None) -> None:
        self._post(crash or ImagesChanged())

    def _call(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function)
