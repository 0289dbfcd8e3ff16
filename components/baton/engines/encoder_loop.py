"""What every encode worker's engine does alike."""

from abc import ABC, abstractmethod
from queue import Queue

from baton.contract import (
    CacheCleared,
    ClearCache,
    Command,
    Emit,
    End,
    LoadSnapshot,
    OutputBatch,
    Request,
    Shutdown,
)


class EncoderLoop(ABC):
    """Takes commands, and the results of other threads, one at a time, and reports after each."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._inbox: Queue[object] = Queue()

    def send(self, command: Command) -> None:
        self._inbox.put(command)

    def run(self) -> None:
        try:
            self._emit(OutputBatch(load=self._load()))
            while not isinstance(item := self._inbox.get(), Shutdown):
                if isinstance(item, Request) and not item.images:
                    end: End | None = End(item.request_id, 0, "stop")
                else:
                    end = self._handle(item)
                cleared = (CacheCleared(),) if isinstance(item, ClearCache) else ()
                self._emit(OutputBatch((end,) if end else (), load=self._load(), cleared=cleared))
        finally:
            self._close()

    @abstractmethod
    def _handle(self, item: object) -> End | None:
        """Return the frame of the request that the item has ended, if any."""

    @abstractmethod
    def _load(self) -> LoadSnapshot: ...

    @abstractmethod
    def _close(self) -> None: ...
