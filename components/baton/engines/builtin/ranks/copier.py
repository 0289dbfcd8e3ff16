"""The host cache's copies on all of an engine's ranks, as rank 0 directs them."""

import itertools
import threading
from collections.abc import Callable
from functools import partial

from baton.engines.builtin.core import BlockCopy
from baton.engines.builtin.executor.host_memory import HostMemory
from baton.engines.builtin.ranks import messages
from baton.engines.builtin.ranks.followers import Followers


class RankCopier:
    """A `Copier`. Each rank copies its share of the same blocks, and the last to end ends the copy.

    `post` hands a callback to the engine's thread.
    """

    def __init__(
        self,
        memory: HostMemory,
        followers: Followers | None,
        num_ranks: int,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._memory = memory
        self._followers = followers
        self._num_ranks = num_ranks
        self._post = post
        self._numbers = itertools.count()
        self._open: dict[int, tuple[int, Callable[[], None]]] = {}  # with the ranks still at work
        self._lock = threading.Lock()
        if followers is not None:
            followers.on_copy_ended = self._end_part

    def start(self, copy: BlockCopy, on_done: Callable[[], None]) -> None:
        number = next(self._numbers)
        with self._lock:
            self._open[number] = self._num_ranks, on_done
        self._memory.start(copy, partial(self._end_part, number))
        if self._followers is not None:
            for rank in range(1, self._num_ranks):
                self._followers.send(rank, messages.StartCopy(number, copy))

    def thread_progress(self) -> dict[str, int]:
        return self._memory.thread_progress()

    def _end_part(self, number: int) -> None:
        with self._lock:
            num_left, on_done = self._open.pop(number)
            if num_left > 1:
                self._open[number] = num_left - 1, on_done
                return
        self._post(on_done)
