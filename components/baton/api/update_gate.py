"""Keeps an update of the weights apart from the calls that use them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class UpdateGate:
    """Calls run side by side, and an update runs alone. All begin in the order of their arrival."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._num_calls = 0
        self._call_ended = asyncio.Event()

    @contextlib.asynccontextmanager
    async def call(self) -> AsyncIterator[None]:
        async with self._turn:
            self._num_calls += 1
        try:
            yield
        finally:
            self._num_calls -= 1
            self._call_ended.set()

    @contextlib.asynccontextmanager
    async def update(self) -> AsyncIterator[None]:
        async with self._turn:
            while self._num_calls:
                self._call_ended.clear()
                await self._call_ended.wait()
            yield
