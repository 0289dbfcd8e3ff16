"""Several requests to the frontend on behalf of one client."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def concurrently(
    call: Callable[[T], Awaitable[R]], items: Iterable[T], width: int
) -> list[R]:
    """The results in order, `width` at a time. The first failure cancels the rest."""
    places = asyncio.Semaphore(width)

    async def one(item: T) -> R:
        async with places:
            return await call(item)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(one(item)) for item in items]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
