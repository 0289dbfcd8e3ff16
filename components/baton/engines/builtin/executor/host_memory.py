"""One rank's memory for the host cache, and the threads that copy blocks to and from it."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from queue import Queue

import numpy as np
import torch

from baton.contract import StartError
from baton.contract.background import start_thread
from baton.engines.builtin.core import BlockCopy, Direction
from baton.transfer.nixl_agent import merged_runs

# A copy proceeds in slices, so that copies take turns. A step's tokens leave a GPU behind whatever
# stores are queued, even on another stream, which is why those slices are small. No slice is queued
# before the last has ended, since steps would wait for it too.
_SLICE_BYTES: dict[Direction, int] = {"stored": 8 * 2**20, "loaded": 32 * 2**20}
_CLOSE_SECONDS = 5

_Runs = list[tuple[int, int, int]]  # of neighbouring blocks: in the pool, in the host, how many
_Slices = Iterator[_Runs]


class HostMemory:
    """Each direction has a thread, and on a GPU a stream. Callbacks come on those threads."""

    def __init__(
        self, pool: torch.Tensor, num_blocks: int, on_failure: Callable[[BaseException], None]
    ) -> None:
        self._pool = pool.view(torch.uint8)
        self._host = torch.empty(num_blocks, self._pool.shape[1], dtype=torch.uint8)
        if pool.is_cuda:
            _pin(self._host)
        self._closing = False
        self._queues: dict[Direction, Queue[tuple[_Slices, Callable[[], None]] | None]] = {
            direction: Queue() for direction in _SLICE_BYTES
        }
        self._num_slices = dict.fromkeys(_SLICE_BYTES, 0)
        self._num_open = dict.fromkeys(_SLICE_BYTES, 0)
        self._lock = threading.Lock()
        self._threads = [
            start_thread(f"host cache, {each}", partial(self._run, each), on_failure)
            for each in _SLICE_BYTES
        ]

    def start(self, copy: BlockCopy, on_done: Callable[[], None]) -> None:
        per_slice = max(_SLICE_BYTES[copy.direction] // self._host.shape[1], 1)
        with self._lock:
            self._num_open[copy.direction] += 1
        self._queues[copy.direction].put((_slices(copy, per_slice), on_done))

    def thread_progress(self) -> dict[str, int]:
        with self._lock:
            busy = [direction for direction, count in self._num_open.items() if count]
        return {f"host cache, {direction}": self._num_slices[direction] for direction in busy}

    def close(self) -> None:
        self._closing = True
        for queue in self._queues.values():
            queue.put(None)
        for thread in self._threads:
            thread.join(_CLOSE_SECONDS)
        if self._pool.is_cuda:
            torch.cuda.cudart().cudaHostUnregister(self._host.data_ptr())  # type: ignore[no-untyped-call]

    def _run(self, direction: Direction) -> None:
        queue = self._queues[direction]
        if self._pool.is_cuda:
            torch.cuda.set_stream(torch.cuda.Stream(self._pool.device))  # type: ignore[no-untyped-call]
        while (job := queue.get()) is not None and not self._closing:
            slices, on_done = job
            if runs := next(slices, None):
                self._copy(direction, runs)
                self._num_slices[direction] += 1
                queue.put(job)
            else:
                with self._lock:
                    self._num_open[direction] -= 1
                on_done()

    def _copy(self, direction: Direction, runs: _Runs) -> None:
        for in_pool, in_host, count in runs:
            source = self._pool[in_pool : in_pool + count]
            target = self._host[in_host : in_host + count]
            if direction == "loaded":
                source, target = target, source
            if self._pool.is_cuda:
                target.copy_(source, non_blocking=True)
            else:
                np.copyto(target.numpy(), source.numpy())  # PyTorch would take the steps' cores
        if self._pool.is_cuda:
            torch.cuda.current_stream().record_event().synchronize()


def _slices(copy: BlockCopy, per_slice: int) -> _Slices:
    for first in range(0, len(copy.pool_blocks), per_slice):
        part = slice(first, first + per_slice)
        yield merged_runs(copy.pool_blocks[part], copy.host_blocks[part])


def _pin(memory: torch.Tensor) -> None:
    """PyTorch's own pinned memory comes in powers of two, and so would exceed the user's size."""
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    status = runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)
    if status != runtime.cudaError.success:
        raise StartError(
            f"CUDA cannot pin {memory.nbytes / 2**30:,.2f} GiB for the host cache: "
            f"{runtime.cudaGetErrorString(status)}; lower --host-cache-gb"
        )
