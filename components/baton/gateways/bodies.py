"""The bodies of requests, within a limit, and of replies."""

import asyncio
import zlib
from typing import TypeVar

import msgspec
from aiohttp import web

from baton.gateways.refusal import RefusalError

T = TypeVar("T")

COMPRESSIONS = ("gzip", "deflate")

_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32


class Stream(web.StreamResponse):
    """Its headers leave with its first piece, which spares the first token a write."""

    _send_headers_immediately = False  # as aiohttp's own Response has it


async def read_body(request: web.Request, limit: int) -> bytes:
    """The whole body, decompressed. No more than `limit` bytes of it are ever held."""
    coding = content_coding(request)
    if coding not in (None, *COMPRESSIONS):
        raise RefusalError(415, f"Content-Encoding {coding!a} is not supported; gzip is")
    body = await _read_as_sent(request, limit)
    return await asyncio.to_thread(_inflate, body, limit) if coding else body


async def read_open_body(request: web.Request, limit: int) -> bytes:
    """Like the frontend, it ignores an unknown coding, since some clients put a charset there."""
    is_compressed = content_coding(request) in COMPRESSIONS
    return await (read_body if is_compressed else _read_as_sent)(request, limit)


async def _read_as_sent(request: web.Request, limit: int) -> bytes:
    _check_size(request.content_length or 0, limit)
    body = bytearray()
    try:
        async for piece in request.content.iter_any():
            _check_size(len(body) + len(piece), limit)
            body += piece
    except web.RequestPayloadError:
        raise RefusalError(400, "the body's chunks are malformed") from None
    return bytes(body)


def content_coding(request: web.Request) -> str | None:
    coding = ", ".join(request.headers.getall("Content-Encoding", ())).strip().lower()
    return None if coding in ("", "identity") else coding


def parse_json(text: bytes | msgspec.Raw, kind: type[T], what: str = "the body") -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError as error:
        raise RefusalError(400, f"{what} is invalid: {error}") from None
    except (ValueError, RecursionError) as error:
        raise RefusalError(400, f"{what} is not valid JSON: {error}") from None


def json_reply(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


def _inflate(packed: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj(_ZLIB_OR_GZIP)
    try:
        body = inflater.decompress(packed, limit + 1)
    except zlib.error as error:
        raise RefusalError(400, f"the body cannot be decompressed: {error}") from None
    _check_size(len(body), limit)
    if not inflater.eof or inflater.unused_data:
        raise RefusalError(400, "the compressed body is cut short, or has bytes after its end")
    return body


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RefusalError(413, f"the body is larger than the limit of {limit} bytes")
