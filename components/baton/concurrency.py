"""Ways to wait for tasks that asyncio lacks."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def gather_or_cancel(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """The results in order. Unlike with `asyncio.gather`, the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def map_concurrently(
    call: Callable[[T], Awaitable[R]], items: Iterable[T], limit: int
) -> list[R]:
    """As `gather_or_cancel`, with at most `limit` calls at a time."""
    slots = asyncio.Semaphore(limit)

    async def call_in_slot(item: T) -> R:
        async with slots:
            return await call(item)

    return await gather_or_cancel(map(call_in_slot, items))


async def is_done_within(future: asyncio.Future[T], seconds: float | None) -> bool:
    """Wait that long at most. Unlike `asyncio.wait_for`, a timeout leaves the future running."""
    done, _ = await asyncio.wait([future], timeout=seconds)
    return bool(done)
