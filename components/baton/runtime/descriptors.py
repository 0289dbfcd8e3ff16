"""The limit on open files, of which each open request takes a few."""

import json
import resource

RESERVED = 128  # for all that is not a request
FEW_FILES = 8192  # under this limit, idle connections could keep new clients out

_ENOUGH = 2**20  # some containers allow a billion, and a program may try to close them all


def raise_descriptor_limit() -> int:
    """The usual soft limit is 1,024, far below the hard one. Return the limit now in force."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, _ENOUGH))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def request_capacity(limit: int) -> int:
    """The open requests that fit. A frontend holds a socket for the client and for each worker."""
    return max(1, (limit - RESERVED) // 3)


def out_of_room(limit: int) -> str:
    return f"too many requests are open for the limit of {limit} open files; try again"


def raw_refusal(limit: int) -> bytes:
    """A whole HTTP reply, for a connection that there is no room to serve."""
    error = {"message": out_of_room(limit), "type": "Service Unavailable", "code": 503}
    body = json.dumps({"error": error})
    return (
        "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
        f"Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()
