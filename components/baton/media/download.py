"""Reads an http or https URL, from public addresses only."""

import socket
from collections.abc import Callable
from typing import Any

import aiohttp

from baton.media.rules import ByteBudget, MediaError

# Returns the kind of a forbidden address, such as "loopback", or None for an allowed one.
AddressRule = Callable[[str], str | None]

MAX_REDIRECTS = 5

_HEADERS = {
    "Accept": "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",
    "User-Agent": "baton-llm",
}


async def download(url: str, budget: ByteBudget, rule: AddressRule) -> bytes:
    """The caller sets the deadline. No error quotes the URL, which may hold a secret."""
    refused: list[str] = []

    def open_socket(target: tuple[Any, ...]) -> socket.socket:
        """Each connection starts here, after DNS and after a redirect, and goes to this address."""
        family, kind, protocol, _, (address, *_) = target
        if forbidden := rule(address):
            refused.append(forbidden)
            raise PermissionError  # aiohttp goes on to the host's next address
        return socket.socket(family, kind, protocol)

    resolver = aiohttp.ThreadedResolver()  # the system's, whether or not aiodns is installed
    connector = aiohttp.TCPConnector(socket_factory=open_socket, resolver=resolver)
    try:
        async with (
            _session(connector) as session,
            session.get(url, max_redirects=MAX_REDIRECTS + 1) as response,
        ):
            if response.status != 200:
                raise MediaError(f"its server answered with HTTP status {response.status}")
            budget.check(response.content_length or 0)
            file = bytearray()
            async for piece in response.content.iter_any():
                budget.append(file, piece)
            return bytes(file)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        if refused and isinstance(error, aiohttp.ClientConnectorError):
            raise MediaError(
                f"its URL leads to a {refused[-1]} address, and the server fetches only from "
                "public ones (--allow-private-media-urls)"
            ) from None
        raise MediaError(_cause(error)) from None


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        headers=_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        trust_env=False,  # a proxy would connect to addresses that the rule never sees
    )


def _cause(error: Exception) -> str:
    match error:
        case aiohttp.TooManyRedirects():
            return f"its URL redirects more than {MAX_REDIRECTS} times"
        case aiohttp.RedirectClientError():
            return "its URL redirects to something that is not an http or https URL"
        case ValueError() if not isinstance(error, aiohttp.ClientSSLError):
            return "its URL is malformed"
        case aiohttp.ClientConnectorDNSError():
            return "its URL names a host that DNS does not know"
        case aiohttp.ClientSSLError():
            return "its server has no valid TLS certificate"
        case aiohttp.ClientConnectorError():
            return "its server cannot be connected to"
    return "its server's answer is incomplete, or not HTTP"
