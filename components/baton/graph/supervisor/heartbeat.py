"""Tells a frozen or late process from a busy one.

Looks are counted instead of time, so a pause of the whole machine is held against nobody.
"""

import asyncio
import contextlib
import math
from pathlib import Path

_TICK_SECONDS = 0.25


async def until_overdue(seconds: float) -> None:
    """Return after that long. With 0, never."""
    if not seconds:
        await asyncio.Event().wait()
    for _ in range(math.ceil(seconds / _TICK_SECONDS)):
        await asyncio.sleep(_TICK_SECONDS)


async def until_silent(record: Path, seconds: float) -> None:
    """Return when the record has not been touched for that long."""
    last_beat, quiet_ticks = 0, 0
    while quiet_ticks * _TICK_SECONDS < seconds:
        await asyncio.sleep(_TICK_SECONDS)
        with contextlib.suppress(OSError):  # no sign either way
            beat = record.stat().st_mtime_ns
            last_beat, quiet_ticks = beat, quiet_ticks + 1 if beat == last_beat else 0
