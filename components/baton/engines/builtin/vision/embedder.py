"""Finds a request's embeddings: in the cache, else at an encoder, else with the tower here."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from baton.cause_log import CauseLog
from baton.contract import EncodedImage, Image, ImageSource, Ticket
from baton.contract.background import DaemonPool
from baton.engines.builtin.vision.cache import Embedding, EmbeddingCache
from baton.engines.builtin.vision.embedding_transfer import EmbeddingTransfer, PullFailed
from baton.engines.builtin.vision.processor import ImageProcessor
from baton.engines.builtin.vision.tower import Tower
from baton.errors import BatonError

# It takes the number of tokens that the images add to the prompt, and says why they do not fit.
LengthCheck = Callable[[int], str | None]

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")
_FALLBACK = (
    "Encoding an image here instead of pulling its embeddings, because %s. Repeats are only "
    "counted, in baton_image_fallbacks_total."
)


class ImagesRefused(Exception):
    """The message is for the client."""


class Embedder:
    """Its coroutines share one event loop. The processor and the tower run on another thread."""

    def __init__(self, processor: ImageProcessor, tower: Tower, cache: EmbeddingCache) -> None:
        self.image_token_id = processor.image_token_id
        self.cache = cache
        self.counts: dict[ImageSource, int] = {"encoded": 0, "cached": 0, "transferred": 0}
        self.fallbacks = 0
        self.calls = 0  # of the processor and the tower
        self._processor = processor
        self._tower = tower
        self._identity = f"{tower.fingerprint} {processor.description}".encode()
        self._thread = DaemonPool("vision tower")
        self._lock = asyncio.Lock()  # so that only one request's pixels are in memory
        self._causes = CauseLog(logging.getLogger(__name__), _FALLBACK)

    @property
    def busy(self) -> bool:
        return self._lock.locked()

    def key(self, image: Image) -> bytes:
        return hashlib.sha256(image.digest + self._identity).digest()

    def close(self, wait_seconds: float) -> None:
        self._thread.close(wait_seconds)

    async def embed(
        self,
        images: Sequence[Image],
        ticket: Ticket | None,
        transfer: EmbeddingTransfer | None,
        check: LengthCheck | None,
    ) -> list[Embedding]:
        keys = [self.key(image) for image in images]
        missing = dict(zip(keys, images, strict=True))
        found: dict[bytes, Embedding] = {}

        def take(embedding: Embedding, source: ImageSource) -> None:
            key = embedding.image.key
            found[key] = embedding
            del missing[key]
            self.cache.put(embedding)
            self.counts[source] += 1
            self.counts["cached"] += keys.count(key) - 1

        def take_cached() -> None:
            for embedding in filter(None, [self.cache.get(key) for key in missing]):
                take(embedding, "cached")

        def check_length(token_ids: dict[bytes, tuple[int, ...]]) -> None:
            known = token_ids | {key: embedding.image.token_ids for key, embedding in found.items()}
            added_tokens = sum(len(known[key]) - 1 for key in keys if key in known)
            if check is not None and (problem := check(added_tokens)):
                raise ImagesRefused(problem)

        take_cached()
        if ticket is not None:
            pulls = [self._pull(key, ticket, transfer) for key in missing]
            for embedding in filter(None, await asyncio.gather(*pulls)):
                take(embedding, "transferred")
        check_length({})
        if missing:
            async with self._lock:
                take_cached()  # the request before may have had the same image
                check_length({})
                tiles = {}
                # All are measured first, so that a prompt that is too long costs no tower time.
                for key, image in missing.items():
                    try:
                        tiles[key] = await self._call(self._processor.tiles, image.data)
                    except (BatonError, ValueError) as error:
                        number = keys.index(key) + 1
                        raise ImagesRefused(f"image {number} cannot be used: {error}") from None
                    check_length({key: image.token_ids for key, image in tiles.items()})
                for key, (token_ids, pixels) in tiles.items():
                    take(
                        Embedding(EncodedImage(key, token_ids), await self._rows(pixels)), "encoded"
                    )
        return [found[key] for key in keys]

    async def _pull(
        self, key: bytes, ticket: Ticket, transfer: EmbeddingTransfer | None
    ) -> Embedding | None:
        offer = next((image for image in ticket.images if image.key == key), None)
        try:
            if offer is None:
                raise PullFailed(
                    "the encoder had another image, model, --dtype or --mm-processor-kwargs"
                )
            if offer.lease is None or transfer is None:
                raise PullFailed(
                    "the encoder had no room for a lease, or a worker runs without NIXL"
                )
            count = offer.token_ids.count(self.image_token_id)
            rows = torch.empty(count, self._tower.width, dtype=self._tower.dtype)
            await transfer.pull(offer.lease, rows)
        except PullFailed as error:
            self.fallbacks += 1
            self._causes.note(str(error))
            return None
        return Embedding(EncodedImage(key, offer.token_ids), rows)

    async def _rows(self, pixels: torch.Tensor) -> torch.Tensor:
        """Several calls let a cancelled request stop, and the watchdog see progress."""
        batches = torch.split(pixels, self._tower.tiles_at_once)
        return torch.cat([await self._call(self._tower.embed, tiles) for tiles in batches])

    async def _call(self, function: Callable[[_Argument], _Result], argument: _Argument) -> _Result:
        self.calls += 1
        return await asyncio.wrap_future(self._thread.submit(function, argument))
