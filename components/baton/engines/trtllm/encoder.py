"""The engine of an encode worker: TensorRT-LLM's `MultimodalEncoder`."""

from concurrent.futures import Future
from typing import Any, NamedTuple

from baton.contract import (
    Abort,
    Emit,
    End,
    EngineInfo,
    Failure,
    LoadSnapshot,
    Release,
    Request,
    Ticket,
)
from baton.contract.background import DaemonPool
from baton.engines.encoder_loop import EncoderLoop
from baton.engines.trtllm.engine import shut_down
from baton.engines.trtllm.image_inputs import ImageInputs, unpack_handles
from baton.engines.trtllm.library import Library

_THREADS = 8  # each waits for one request, and the encoder batches them


class _Done(NamedTuple):
    request: Request
    future: Future[Ticket | Failure]


class TrtllmEncoder(EncoderLoop):
    def __init__(
        self, library: Library, encoder: Any, inputs: ImageInputs, info: EngineInfo, emit: Emit
    ) -> None:
        super().__init__(emit)
        self.info = info
        self._library = library
        self._llm = encoder
        self._inputs = inputs
        self._threads = DaemonPool("encode", _THREADS)
        self._open: dict[str, Future[Ticket | Failure]] = {}
        self._encoded = self._finished = 0

    def progress(self) -> int | None:
        return self._finished if self._open else None

    def _handle(self, item: object) -> End | None:
        match item:
            case Request():
                future = self._open[item.request_id] = self._threads.submit(self._encode, item)
                future.add_done_callback(lambda done: self._inbox.put(_Done(item, done)))
            case _Done(request, future) if not future.cancelled():
                return self._finish(request, future)
            case Abort() if item.request_id in self._open:
                self._open.pop(item.request_id).cancel()
                return End(item.request_id, 0, "cancelled")
            case Release():
                self._release(item.ticket)
        return None

    def _finish(self, request: Request, future: Future[Ticket | Failure]) -> End | None:
        result, name = future.result(), request.request_id  # any other error is fatal
        self._finished += 1
        if isinstance(result, Ticket):
            self._encoded += len(request.images)
        if self._open.get(name) is not future:  # it was aborted, but the work had already begun
            if isinstance(result, Ticket):
                self._release(result)
            return None
        del self._open[name]
        if isinstance(result, Failure):
            return End(name, 0, "error", result)
        return End(name, 0, "stop", ticket=result)

    def _encode(self, request: Request) -> Ticket | Failure:
        try:
            pictures = self._inputs.pictures(request)
            # Called alone, the processor's errors cannot be taken for the engine's.
            length = len(self._inputs.expanded(request.prompt, pictures))
        except Exception as error:
            return Failure("invalid_request", f"the images cannot be used: {error}")
        try:
            inputs = self._inputs.inputs(request.prompt, pictures)
            (output,) = self._llm.generate([inputs], use_tqdm=False)
        except ValueError as error:
            return Failure("invalid_request", f"the images cannot be used: {error}")
        except self._library.RequestError as error:
            return Failure("internal", f"TensorRT-LLM failed the request: {error}")
        params = output.disaggregated_params
        if not getattr(params, "multimodal_embedding_handles", None):
            return Failure("internal", "TensorRT-LLM's encoder gave no embeddings")
        return Ticket(
            self.info.layout, length, 0, (), engine_state=self._inputs.pack(request, params)
        )

    def _release(self, ticket: Ticket) -> None:
        if (handles := unpack_handles(ticket)) is not None and handles.reachable:
            self._threads.submit(self._inputs.free, handles)

    def _load(self) -> LoadSnapshot:
        running = min(len(self._open), _THREADS)
        return LoadSnapshot(
            requests={"waiting": len(self._open) - running, "transferring": 0, "running": running},
            images={"encoded": self._encoded},
        )

    def _close(self) -> None:
        self._threads.close()
        shut_down(self._llm)
