"""The engine of an encode worker: the vision tower alone."""

from collections.abc import Callable
from functools import partial

from baton.contract import (
    Abort,
    ClearCache,
    Emit,
    End,
    EngineInfo,
    LoadSnapshot,
    Release,
    Request,
    Ticket,
)
from baton.engines.builtin.vision.results import Embedded, Post
from baton.engines.builtin.vision.service import ImageService
from baton.engines.encoder_loop import EncoderLoop
from baton.transfer.events import TransferCrashed


class EncoderEngine(EncoderLoop):
    def __init__(self, info: EngineInfo, serve: Callable[[Post], ImageService], emit: Emit) -> None:
        super().__init__(emit)
        self.info = info
        self._service = serve(self._inbox.put)
        self._owners: dict[str, object] = {}  # by request id, which a later request may reuse

    def progress(self) -> int | None:
        return self._service.progress()

    def thread_progress(self) -> dict[str, int]:
        return self._service.thread_progress()

    def _handle(self, item: object) -> End | None:
        match item:
            case Request():
                owner = self._owners[item.request_id] = object()
                self._service.submit(owner, item, partial(_too_long, self.info.max_seq_len))
            case Embedded():
                return self._finish(item)
            case Abort() if item.request_id in self._owners:
                self._service.cancel(self._owners.pop(item.request_id))
                return End(item.request_id, 0, "cancelled")
            case Release():
                self._service.release(item.ticket.images)
            case ClearCache():
                self._service.clear_cache()
            case TransferCrashed():
                raise RuntimeError(f"the {item.thread} thread failed") from item.error
        return None

    def _finish(self, embedded: Embedded) -> End | None:
        name = next((name for name, owner in self._owners.items() if owner is embedded.owner), None)
        if name is None:  # it crossed an abort
            self._service.release(embedded.images)
            return None
        del self._owners[name]
        if embedded.failure is not None:
            return End(name, 0, "error", embedded.failure)
        tokens = sum(len(image.token_ids) for image in embedded.images)
        ticket = Ticket(self.info.layout, tokens, 0, (), images=embedded.images)
        return End(name, 0, "stop", ticket=ticket)

    def _load(self) -> LoadSnapshot:
        running = min(len(self._owners), 1)  # the tower takes one request at a time
        waiting = len(self._owners) - running
        load = LoadSnapshot(requests={"waiting": waiting, "transferring": 0, "running": running})
        return self._service.add_to(load)

    def _close(self) -> None:
        self._service.close()


def _too_long(context: int, added_tokens: int) -> str | None:
    if added_tokens < context:
        return None
    return f"the images take at least {added_tokens} tokens, but the context holds {context}"
