"""Runs simulations side by side, each in a forked process."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from baton.errors import BatonError

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

# Set once in each child, so that what it holds is not pickled for each item.
_inherited: list[Callable[[Any], Any]] = []


def run_all(work: Callable[[Item], Outcome], items: Sequence[Item], jobs: int) -> Iterator[Outcome]:
    """In the order in which they end."""
    if min(jobs, len(items)) <= 1:
        yield from map(work, items)
        return
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(min(jobs, len(items)), context, _init_process, (work,)) as pool:
        try:
            for future in as_completed([pool.submit(_run, item) for item in items]):
                yield future.result()
        except BrokenProcessPool:
            raise BatonError("a simulation was killed; if memory ran out, lower --jobs") from None
        except BaseException:
            for child in multiprocessing.active_children():
                child.kill()
            raise


def _init_process(work: Callable[[Any], Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _inherited.append(work)


def _run(item: object) -> Any:
    return _inherited[0](item)
