"""Whether a prefill engine is there, before this engine is told to pull from it.

At first contact the Python transceiver asks the other engine to describe itself, on the executor's
loop and with no time limit. One that has died would stop every request of this engine.
"""

import asyncio
import time
from urllib.parse import urlsplit

from baton.engines.trtllm.handoff import Handoff

_GREETING_SECONDS = 2
_VALID_SECONDS = 1  # one check of a prefill engine serves all its tickets for this long


class PrefillLiveness:
    """Use it on the event loop only."""

    def __init__(self) -> None:
        self._checks: dict[str, tuple[float, asyncio.Task[bool]]] = {}

    async def problem(self, handoff: Handoff) -> str | None:
        """Why not to pull. The C++ transceiver names no address, and keeps to its own timeout."""
        endpoint = handoff.params.get("ctx_info_endpoint")
        if isinstance(endpoint, list):  # the engine takes the first of them
            endpoint = next(iter(endpoint), None)
        if not isinstance(endpoint, str) or not endpoint.startswith("tcp://"):
            return None
        now = time.monotonic()
        self._checks = {
            address: (began, check)
            for address, (began, check) in self._checks.items()
            if not check.done() or began > now - _VALID_SECONDS
        }
        if endpoint not in self._checks:
            self._checks[endpoint] = now, asyncio.create_task(_greets(endpoint))
        if await asyncio.shield(self._checks[endpoint][1]):
            return None
        return f"the prefill worker does not answer at {endpoint}"


async def _greets(endpoint: str) -> bool:
    """Wait for ZeroMQ's greeting, since the kernel accepts connections for a frozen process too."""
    try:
        address = urlsplit(endpoint)
        async with asyncio.timeout(_GREETING_SECONDS):
            reader, writer = await asyncio.open_connection(address.hostname, address.port)
            try:
                return bool(await reader.read(1))
            finally:
                writer.close()
    except (OSError, ValueError):  # a timeout is an OSError
        return False
