"""Which request targets may reach a frontend, whose other routes are not for clients."""

import re
from urllib.parse import unquote

_UNDER_V1 = re.compile(r"/v1/[!-\"$-~]*")  # visible ASCII, except '#'


def is_under_v1(target: str) -> bool:
    """Whether a path, with any query, stays under /v1 however a server on the way tidies it."""
    path = unquote(unquote(target.partition("?")[0]))
    return bool(_UNDER_V1.fullmatch(target)) and ".." not in re.split(r"[/\\;]", path)
