"""From a request's URLs to files that are known to be pictures within the limits."""

import asyncio
import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from baton.concurrency import gather_or_cancel
from baton.contract import Image
from baton.media.addresses import forbidden_kind
from baton.media.download import download
from baton.media.local_urls import read_data_url, read_file_url
from baton.media.pictures import open_picture
from baton.media.rules import ByteBudget, MediaError, MediaRules

# Few, since each may hold a decoded picture of some hundred megabytes.
_decoders = ThreadPoolExecutor(2, "pictures")


async def read_images(urls: Sequence[str], rules: MediaRules) -> tuple[Image, ...]:
    """The files, side by side and under one deadline. They are not decoded yet."""
    if len(urls) > rules.max_images:
        raise MediaError(
            f"the request has {len(urls)} images, and the limit is {rules.max_images} "
            "(--max-images)"
        )
    budget = ByteBudget(rules.max_file_bytes)

    async def read(index: int, url: str) -> Image:
        with _numbered_errors(index):
            data = await _read(url, budget, rules)
        return await asyncio.get_running_loop().run_in_executor(_decoders, image_of, data)

    return tuple(await gather_or_cancel(read(index, url) for index, url in enumerate(urls)))


async def check_images(images: Sequence[Image], rules: MediaRules) -> None:
    """Decode each, so that no engine is given a bad one."""
    loop = asyncio.get_running_loop()
    for index, image in enumerate(images):
        with _numbered_errors(index):
            await loop.run_in_executor(_decoders, open_picture, image.data, rules.max_pixels)


def image_of(data: bytes) -> Image:
    return Image(data, hashlib.sha256(data).digest())


def scheme_of(url: str) -> str:
    return url[:8].partition(":")[0].lower()


async def _read(url: str, budget: ByteBudget, rules: MediaRules) -> bytes:
    scheme = scheme_of(url)
    if scheme == "data":  # not on the threads that a slow DNS server can keep busy
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(_decoders, read_data_url, url, budget)
    if scheme not in ("file", "http", "https"):
        raise MediaError("its URL must start with data:, https:, http: or file:")
    try:
        async with asyncio.timeout(rules.seconds):
            if scheme == "file":
                return await asyncio.to_thread(read_file_url, url, budget, rules.local_folder)
            rule = (lambda _: None) if rules.allow_private else forbidden_kind
            return await download(url, budget, rule)
    except TimeoutError:
        raise MediaError(
            f"it did not arrive within {rules.seconds:g} s (--media-timeout-seconds)"
        ) from None


@contextlib.contextmanager
def _numbered_errors(index: int) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise MediaError(f"image {index + 1} cannot be used: {error}") from None
