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

# Given by how many tokens the images lengthen the prompt, why that cannot be served.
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
        self._turn = asyncio.Lock()  # so that only one request's pixels are in memory
        self._causes = CauseLog(logging.getLogger(__name__), _FALLBACK)

    @property
    def busy(self) -> bool:
        return self._turn.locked()

    def key(self, image: Image) -> bytes:
        return hashlib.sha256(image.digest + self._identity).digest()

    def close(self, wait_seconds: float) -> None:
        self._thread.close(wait_seconds)

    async def embed(
        self,
        images: Sequence[Image],
        ticket: Ticket | None,
        transfer: EmbeddingTransfer | None,
        check: LengthCheck,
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
            known = token_ids | {key: each.image.token_ids for key, each in found.items()}
            if problem := check(sum(len(known[key]) - 1 for key in keys if key in known)):
                raise ImagesRefused(problem)

        take_cached()
        if ticket is not None:
            pulls = [self._pull(key, ticket, transfer) for key in missing]
            for embedding in filter(None, await asyncio.gather(*pulls)):
                take(embedding, "transferred")
        check_length({})
        if missing:
            async with self._turn:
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
                    check_length({key: each.token_ids for key, each in tiles.items()})
                for key, (token_ids, pixels) in tiles.items():
                    take(
                        Embedding(EncodedImage(key, token_ids), await self._rows(pixels)), "encoded"
                    )
        return [found[key] for key in keys]

    async def _pull(
        self, key: bytes, ticket: Ticket, transfer: EmbeddingTransfer | None
    ) -> Embedding | None:
        offer = next((each for each in ticket.images if each.key == key), None)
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
        """In several calls, between which a cancelled request stops and a watchdog sees life."""
        groups = torch.split(pixels, self._tower.tiles_at_once)
        return torch.cat([await self._call(self._tower.embed, each) for each in groups])

    async def _call(self, function: Callable[[_Argument], _Result], argument: _Argument) -> _Result:
        self.calls += 1
        return await asyncio.wrap_future(self._thread.submit(function, argument))
