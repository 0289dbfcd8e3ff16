"""One HTTP exchange with a process of the deployment."""

import http.client
from collections.abc import Mapping
from urllib.parse import urlsplit


def fetch(
    url: str, seconds: float, body: str | None = None, headers: Mapping[str, str] | None = None
) -> tuple[int, str]:
    """The status and the text. Not by urllib, which would go through the user's HTTP proxy."""
    address = urlsplit(url)
    connection = http.client.HTTPConnection(address.netloc, timeout=seconds)
    try:
        connection.request("GET" if body is None else "POST", address.path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")
    finally:
        connection.close()
