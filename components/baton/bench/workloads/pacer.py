"""Which of a workload's requests may start, for the load generator and the simulator alike."""

import heapq
from collections import defaultdict

from baton.bench.workloads.workload import Workload


class Pacer:
    """It names a request by its index in the workload."""

    def __init__(self, workload: Workload) -> None:
        self.arrivals: list[tuple[float, int]] = []  # the times that depend on no other request
        self._requests = workload.requests
        self._free_slots = workload.concurrency
        self._ready: list[int] = []  # a heap of the requests that lack only a slot
        self._dependents: defaultdict[int, list[int]] = defaultdict(list)
        for index, request in enumerate(workload.requests):
            if request.after is not None:
                self._dependents[request.after].append(index)
            elif request.arrival is None:
                self._ready.append(index)
            else:
                self.arrivals.append((request.arrival, index))
        self.arrivals.sort()

    def fill_slots(self) -> list[int]:
        """The requests that start now."""
        count = min(self._free_slots, len(self._ready))
        self._free_slots -= count
        return [heapq.heappop(self._ready) for _ in range(count)]

    def finish(self, index: int, now: float) -> list[tuple[float, int]]:
        """Free a request's slot, and return the arrivals that have waited for it to end."""
        if self._requests[index].arrival is None:
            self._free_slots += 1
        arrivals = []
        for dependent in self._dependents.pop(index, ()):
            if (arrival := self._requests[dependent].arrival) is None:
                heapq.heappush(self._ready, dependent)
            else:
                arrivals.append((max(arrival, now), dependent))
        return arrivals
