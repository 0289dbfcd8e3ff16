"""Waits that end in a failed check when their time is up."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from baton.errors import BatonError

_POLL_SECONDS = 0.05


class CheckFailed(BatonError):
    """`fix` replaces the check's usual advice."""

    def __init__(self, text: str, fix: str | None = None) -> None:
        super().__init__(text)
        self.fix = fix


@contextlib.asynccontextmanager
async def within(seconds: float, problem: str) -> AsyncIterator[None]:
    """`problem` is the start of a sentence, as in "no answer came"."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise CheckFailed(f"{problem} within {seconds:g} s") from None


async def until(condition: Callable[[], Awaitable[object]], seconds: float, problem: str) -> None:
    async with within(seconds, problem):
        while not await condition():
            await asyncio.sleep(_POLL_SECONDS)
