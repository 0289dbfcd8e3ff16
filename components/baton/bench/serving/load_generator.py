"""The load generator: starts each of a workload's calls when it is due."""

import asyncio
import heapq
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable

from baton.bench.report.outcome import Outcome
from baton.bench.workloads.workload import RequestSpec, Workload

Clock = Callable[[], float]
Send = Callable[[bytes, Outcome, Clock], Awaitable[None]]


class LoadGenerator:
    """`record` hears of each request as it ends, so a cancelled run keeps what had finished."""

    def __init__(
        self,
        workload: Workload,
        make_body: Callable[[RequestSpec], bytes],
        send: Send,
        record: Callable[[Outcome], None],
    ) -> None:
        self._requests = workload.requests
        self._free_slots = workload.concurrency
        self._make_body = make_body
        self._send = send
        self._record = record
        self._tasks = asyncio.TaskGroup()
        self._started = 0.0
        self._ready: list[int] = []  # a heap of the calls that lack only a slot
        self._followers: defaultdict[int, list[int]] = defaultdict(list)

    async def run(self) -> None:
        timed = []
        for index, request in enumerate(self._requests):
            if request.after is not None:
                self._followers[request.after].append(index)
            elif request.arrival is None:
                self._ready.append(index)
            else:
                timed.append((request.arrival, index))
        timed.sort()
        self._started = time.perf_counter()
        async with self._tasks:
            self._fill_slots()
            for arrival, index in timed:
                await self._sleep_until(arrival)
                self._tasks.create_task(self._send_when_due(index, arrival))

    def _clock(self) -> float:
        return time.perf_counter() - self._started

    async def _sleep_until(self, due: float) -> None:
        while (early := due - self._clock()) > 0:  # a timer may fire a little before its time
            await asyncio.sleep(early)

    def _fill_slots(self) -> None:
        while self._free_slots and self._ready:
            self._free_slots -= 1
            self._tasks.create_task(self._send_when_due(heapq.heappop(self._ready), None))

    async def _send_when_due(self, index: int, due: float | None) -> None:
        body = self._make_body(self._requests[index])
        if due is not None:
            await self._sleep_until(due)
        sent = self._clock()
        outcome = Outcome(index=index, due=sent if due is None else due, sent=sent)
        await self._send(body, outcome, self._clock)
        outcome.ended = self._clock()
        self._record(outcome)
        for follower in self._followers.pop(index, ()):
            arrival = self._requests[follower].arrival
            if arrival is None:
                heapq.heappush(self._ready, follower)
            else:
                self._tasks.create_task(self._send_when_due(follower, max(arrival, outcome.ended)))
        self._free_slots += due is None
        self._fill_slots()
