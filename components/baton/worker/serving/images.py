"""A request's images: read under the worker's rules, and forwarded to the next worker."""

import base64
import hashlib
from collections.abc import Sequence

from baton.contract import Image
from baton.media.loader import scheme_of
from baton.media.rules import MIB, MediaRules
from baton.settings.worker import WorkerSettings

_MAX_FORWARDED_BYTES = 8 * MIB


def media_rules(settings: WorkerSettings) -> MediaRules:
    return MediaRules(
        max_images=settings.max_images,
        max_file_bytes=int(settings.max_file_size_mb * MIB),
        max_pixels=settings.max_image_pixels,
        seconds=settings.media_timeout_seconds,
        local_folder=settings.allowed_local_media_path,
        allow_private=settings.allow_private_media_urls,
    )


def hash_images(images: Sequence[Image]) -> int:
    """Equal for equal content, and 0 for no images."""
    digest = hashlib.sha256(b"".join(image.digest for image in images)).digest()
    return int.from_bytes(digest[:7]) if images else 0


def forwarded_urls(urls: Sequence[str], images: Sequence[Image]) -> list[str | None]:
    """What prefill fetched, as data URLs for decode. For a None, decode reads the original URL."""
    forwarded: list[str | None] = []
    room = _MAX_FORWARDED_BYTES
    for url, image in zip(urls, images, strict=True):
        if scheme_of(url) == "data" or len(image.data) > room:
            forwarded.append(None)
        else:
            room -= len(image.data)
            forwarded.append(f"data:;base64,{base64.b64encode(image.data).decode()}")
    return forwarded
