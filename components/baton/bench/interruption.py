"""Runs a benchmark until it ends or a signal stops it."""

from collections.abc import Coroutine
from typing import Any

import uvloop

from baton.runtime.lifecycle import first_of, stop_event

INTERRUPTED_STATUS = 130


def run_until_interrupted(work: Coroutine[Any, Any, None]) -> bool:
    """False if SIGINT or SIGTERM cancelled the work. Either way it has cleaned up."""

    async def run() -> bool:
        stop = stop_event()
        await first_of(stop.wait(), work)
        return not stop.is_set()

    return uvloop.run(run())
