"""Tells a frozen or late process from a busy one.

Looks are counted instead of time, so a pause of the whole machine is held against nobody.
"""

import asyncio
import contextlib
import math
from pathlib import Path

_LOOK_SECONDS = 0.25


async def until_overdue(seconds: float) -> None:
    """Return after that long. With 0, never."""
    if not seconds:
        await asyncio.Event().wait()
    for _ in range(math.ceil(seconds / _LOOK_SECONDS)):
        await asyncio.sleep(_LOOK_SECONDS)


async def until_silent(record: Path, seconds: float) -> None:
    """Return when the record has not been touched for that long."""
    last_beat, quiet_looks = 0, 0
    while quiet_looks * _LOOK_SECONDS < seconds:
        await asyncio.sleep(_LOOK_SECONDS)
        with contextlib.suppress(OSError):  # no sign either way
            beat = record.stat().st_mtime_ns
            last_beat, quiet_looks = beat, quiet_looks + 1 if beat == last_beat else 0
