"""Requests with images on an `LLM`: with an encoder's handles if they serve, else with pictures."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from baton.cause_log import CauseLog
from baton.contract import EngineInfo, Request, Ticket
from baton.contract.background import DaemonPool
from baton.contract.limits import expansion_refusal
from baton.engines.trtllm.cache_salts import IMAGE_SALT
from baton.engines.trtllm.image_inputs import Handles, ImageInputs, unpack_handles
from baton.engines.trtllm.output_batcher import OutputBatcher
from baton.engines.trtllm.runs import RequestFailed, Run

# `RunLauncher.launch`, with every argument bound except `inputs` and `embeddings`.
Launch = Callable[..., Run]

_REMEMBERED_HANDLES = 65536
_FALLBACK = (
    "Encoding images here instead of taking the encoder's embeddings, because %s. Repeats are "
    "only counted, in baton_image_fallbacks_total."
)


@dataclass
class _OpenRequest:
    unexpanded: Request
    pictures: list[Any]
    counted: bool = False  # images are counted once, however many choices there are


class ImageRequests:
    """Use it on the event loop only."""

    def __init__(self, inputs: ImageInputs, info: EngineInfo, batcher: OutputBatcher) -> None:
        self._inputs = inputs
        self._info = info
        self._batcher = batcher
        self._thread = DaemonPool("images")
        self._open: dict[str, _OpenRequest] = {}
        self._used: OrderedDict[str, None] = OrderedDict()
        self._causes = CauseLog(logging.getLogger(__name__), _FALLBACK)

    def thread_progress(self) -> dict[str, int]:
        """Safe from any thread."""
        return self._thread.thread_progress()

    async def expand(self, request: Request) -> Request:
        """The request as the engine sees it. The caller must `close` it, even after a failure."""

        def measure() -> tuple[list[Any], tuple[int, ...]]:
            pictures = self._inputs.pictures(request)
            return pictures, self._inputs.expanded(request.prompt, pictures)

        try:
            pictures, prompt = await asyncio.wrap_future(self._thread.submit(measure))
        except Exception as error:  # each model's processor raises what it likes
            raise RequestFailed("invalid_request", f"the images cannot be used: {error}") from None
        if problem := expansion_refusal(request, self._info, len(prompt) - len(request.prompt)):
            raise RequestFailed("invalid_request", problem)
        self._open[request.request_id] = _OpenRequest(request, pictures)
        # A decode engine is given no image, and would file its blocks under the tokens alone.
        salt = IMAGE_SALT + self._inputs.key(request, request.cache_salt)
        return replace(request, prompt=prompt, cache_salt=salt)

    async def begin(self, request: Request, launch: Launch, output_ids: tuple[int, ...]) -> Run:
        """A run that has its first output."""
        state = self._open[request.request_id]
        unexpanded = state.unexpanded
        count = 0 if state.counted else len(request.images)
        state.counted = True
        prompt = (*unexpanded.prompt, *output_ids)
        if count and (ticket := _unopened_ticket(unexpanded)) is not None:
            try:
                handles = self._usable(unexpanded, ticket)
                run = launch(inputs=self._inputs.inputs(prompt, None), embeddings=handles.params)
                self._use(handles)
                await run.begin()
            except RequestFailed as error:
                self._causes.note(str(error))
                self._batcher.count_image_fallbacks(count)
            else:
                self._batcher.count_images("transferred", count)
                return run
        run = await launch(inputs=self._inputs.inputs(prompt, state.pictures)).begin()
        self._batcher.count_images("encoded", count)
        return run

    def close(self, request: Request) -> None:
        self._open.pop(request.request_id, None)
        if (ticket := _unopened_ticket(request)) is not None:
            self.release(ticket)

    def release(self, ticket: Ticket) -> None:
        handles = unpack_handles(ticket)
        if handles is not None and handles.reachable and handles.name not in self._used:
            self._use(handles)
            self._thread.submit(self._inputs.free, handles)

    def _usable(self, request: Request, ticket: Ticket) -> Handles:
        handles = unpack_handles(ticket)
        if handles is None or handles.key != self._inputs.key(request, request.prompt):
            problem = "the encoder had another release, model, prompt or --mm-processor-kwargs"
        elif not handles.reachable:
            problem = "the encoder is on another host, where its embeddings now stay allocated"
        elif not self._inputs.takes_handles:
            problem = "TensorRT-LLM takes no embeddings from an encoder for this model"
        elif handles.name in self._used:
            problem = "they have been used before"
        else:
            return handles
        raise RequestFailed("internal", problem)

    def _use(self, handles: Handles) -> None:
        self._used[handles.name] = None
        if len(self._used) > _REMEMBERED_HANDLES:
            self._used.popitem(last=False)


def _unopened_ticket(request: Request) -> Ticket | None:
    """A decode request's image ticket has already been opened by the prefill worker."""
    return None if request.phase == "decode" else request.image_ticket
