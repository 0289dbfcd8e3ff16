"""Run as a child: one rank, with the same collectives that the built-in engine uses.

python -m baton.doctor.collectives_child RANK SIZE cpu|cuda STORE
"""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from baton.arithmetic import ceil_div
from baton.doctor.child import answer, run_as_child
from baton.doctor.collectives import LARGE_BYTES, SMALL_BYTES, RankReport
from baton.engines.builtin.executor.device import choose_device
from baton.engines.builtin.ranks.collectives import join
from baton.engines.builtin.ranks.group import RankGroup

_SMALL_ROUNDS, _LARGE_ROUNDS = 100, 5
_PERIOD = 65521  # a prime, so that a piece that lands in another's place shows


class _Trial:
    """Tensors of one size and type. A rank can make every rank's, and so knows each result."""

    def __init__(
        self, ranks: RankGroup, device: torch.device, num_bytes: int, dtype: torch.dtype
    ) -> None:
        self._ranks, self._device, self._dtype = ranks, device, dtype
        # Only a tensor that the ranks can divide evenly takes the path of large sums.
        self._length = num_bytes // dtype.itemsize // ranks.size * ranks.size

    def wrong_results(self) -> Iterator[str]:
        ranks = self._ranks
        if not torch.equal(ranks.sum(self._part(ranks.rank)), self._sum_in_order()):
            yield "sum"
        gathered = ranks.gather(self._part(ranks.rank))
        if not all(torch.equal(gathered[rank], self._part(rank)) for rank in range(ranks.size)):
            yield "gather"
        ranks.broadcast(received := self._part(ranks.rank))
        if not torch.equal(received, self._part(0)):
            yield "broadcast"
        # The input arrives after the capture, so only a real replay gives the right sum.
        replay = self._captured_sum(tensor := torch.zeros_like(received))
        tensor.copy_(self._part(ranks.rank))
        if not torch.equal(replay(), self._sum_in_order()):
            yield "sum in a CUDA graph" if tensor.is_cuda else "sum"

    def seconds_per_sum(self, rounds: int) -> float:
        replay = self._captured_sum(self._part(self._ranks.rank))
        replay()[0].item()  # all ranks start together
        start = time.perf_counter()
        for _ in range(rounds):
            total = replay()
        total[0].item()  # waits for the device
        return (time.perf_counter() - start) / rounds

    def _part(self, rank: int) -> torch.Tensor:
        numbers = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(rank))
        repeats = ceil_div(self._length, _PERIOD)
        return numbers.to(self._device, self._dtype).repeat(repeats)[: self._length]

    def _sum_in_order(self) -> torch.Tensor:
        total = self._part(0).float()
        for rank in range(1, self._ranks.size):
            total += self._part(rank)
        return total.to(self._dtype)

    def _captured_sum(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """On a GPU the result replays a CUDA graph, as a decode step does."""
        if not tensor.is_cuda:
            return lambda: self._ranks.sum(tensor)
        self._ranks.sum(tensor)  # NCCL and Triton set themselves up on first use
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread may call CUDA meanwhile.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            total = self._ranks.sum(tensor)

        def replay(_input: torch.Tensor = tensor) -> torch.Tensor:  # a graph keeps no input alive
            graph.replay()
            return total

        return replay


def try_collectives(ranks: RankGroup, device: torch.device) -> RankReport:
    """A wrong result does not raise, since the other ranks would then wait for this one."""
    sizes = (SMALL_BYTES, LARGE_BYTES[device.type])
    # In float32 another order of addition changes many of the sums, and in bfloat16 hardly any.
    types = (torch.float32, torch.bfloat16)
    trials = (_Trial(ranks, device, size, dtype) for size in sizes for dtype in types)
    wrong = [name for trial in trials for name in trial.wrong_results()]
    small, large = (_Trial(ranks, device, size, torch.bfloat16) for size in sizes)
    return RankReport(
        list(dict.fromkeys(wrong)),
        small.seconds_per_sum(_SMALL_ROUNDS),
        large.seconds_per_sum(_LARGE_ROUNDS),
    )


def _main(rank: str, size: str, kind: str, store: str) -> None:
    torch.set_num_threads(1)  # the ranks would fight over the cores
    device = choose_device(f"cuda:{rank}" if kind == "cuda" else "cpu")
    ranks = join(Path(store), int(rank), int(size), device, exact=True, shares_device=False)
    answer(try_collectives(ranks, device))
    sys.stdin.read()  # the other ranks may still be reading from this one


if __name__ == "__main__":
    run_as_child(lambda: _main(*sys.argv[1:]))
