"""The load generator: starts each of a workload's requests when it is due."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from baton.bench.report.outcome import Outcome
from baton.bench.workloads.pacer import Pacer
from baton.bench.workloads.workload import RequestSpec, Workload

Clock = Callable[[], float]
Send = Callable[[bytes, Outcome, Clock], Awaitable[None]]


class LoadGenerator:
    """`record` gets each outcome at once, so a cancelled run keeps what had finished."""

    def __init__(
        self,
        workload: Workload,
        make_body: Callable[[RequestSpec], bytes],
        send: Send,
        record: Callable[[Outcome], None],
    ) -> None:
        self._requests = workload.requests
        self._pacer = Pacer(workload)
        self._make_body = make_body
        self._send = send
        self._record = record
        self._tasks = asyncio.TaskGroup()
        self._started = 0.0

    async def run(self) -> None:
        self._started = time.perf_counter()
        async with self._tasks:
            self._fill_slots()
            for arrival, index in self._pacer.arrivals:
                await self._sleep_until(arrival)
                self._tasks.create_task(self._send_when_due(index, arrival))

    def _clock(self) -> float:
        return time.perf_counter() - self._started

    async def _sleep_until(self, due: float) -> None:
        while (early := due - self._clock()) > 0:  # a timer may fire a little before its time
            await asyncio.sleep(early)

    def _fill_slots(self) -> None:
        for index in self._pacer.fill_slots():
            self._tasks.create_task(self._send_when_due(index, None))

    async def _send_when_due(self, index: int, due: float | None) -> None:
        body = self._make_body(self._requests[index])
        if due is not None:
            await self._sleep_until(due)
        sent = self._clock()
        outcome = Outcome(index=index, due=sent if due is None else due, sent=sent)
        await self._send(body, outcome, self._clock)
        outcome.ended = self._clock()
        self._record(outcome)
        for arrival, dependent in self._pacer.finish(index, outcome.ended):
            self._tasks.create_task(self._send_when_due(dependent, arrival))
        self._fill_slots()
