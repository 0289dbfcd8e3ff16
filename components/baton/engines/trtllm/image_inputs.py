"""A request's images as TensorRT-LLM's multimodal inputs, and an encoder's handles in a ticket."""

import functools
import hashlib
import json
import logging
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from baton.contract import Request, StartError, Ticket
from baton.engines.trtllm.library import Library
from baton.engines.trtllm.options import TrtllmOptions
from baton.media.pictures import open_picture

logger = logging.getLogger(__name__)

_TENSOR_FIELDS = ("mrope_position_ids_handle", "mrope_position_deltas_handle")
_FIELDS = ("multimodal_embedding_handles", "multimodal_hashes", *_TENSOR_FIELDS)


class Handles(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Embeddings in an encoder's GPU memory, which stay there until they are opened, once."""

    name: str
    host: str  # CUDA IPC works only within one host
    key: str  # a hash of everything that they were computed from
    params: dict[str, Any]  # keywords of `DisaggregatedParams`

    @property
    def reachable(self) -> bool:
        return self.host == _host()


class ImageInputs:
    """For an `LLM` or a `MultimodalEncoder`."""

    def __init__(self, library: Library, llm: Any, options: TrtllmOptions) -> None:
        # The default processor would ignore the images, and answer from the text alone.
        if type(llm.input_processor).__name__ == "DefaultInputProcessor":
            raise StartError(
                f"TensorRT-LLM {library.version} takes no images for {llm.args.model}; "
                "leave --modality multimodal out"
            )
        self._library = library
        self._llm = llm
        self._options = options.mm_processor_kwargs
        self._identity = [library.version, str(llm.args.model), llm.args.revision, self._options]

    @property
    def takes_handles(self) -> bool:
        return bool(getattr(self._llm.input_processor, "support_mm_disagg", False))

    def key(self, request: Request, *more: object) -> str:
        digests = [image.digest.hex() for image in request.images]
        text = json.dumps([self._identity, digests, more], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def pictures(self, request: Request) -> list[Any]:
        """Slow. Raises `BatonError` for a bad file."""
        return [open_picture(image.data) for image in request.images]

    def inputs(self, token_ids: Sequence[int], pictures: list[Any] | None) -> dict[str, Any]:
        """As text, the only form that every model's processor takes. Handles need no pictures."""
        text = self._llm.tokenizer.decode(list(token_ids), skip_special_tokens=False)
        inputs = {"prompt": text, "mm_processor_kwargs": dict(self._options)}
        return inputs if pictures is None else inputs | {"multi_modal_data": {"image": pictures}}

    def expanded(self, token_ids: Sequence[int], pictures: list[Any]) -> tuple[int, ...]:
        """Slow. The prompt as the engine will see it, which it tells only once it has begun."""
        params = self._library.SamplingParams(add_special_tokens=False)
        return tuple(self._llm.input_processor(self.inputs(token_ids, pictures), params)[0])

    def pack(self, request: Request, params: Any) -> bytes:
        values = {name: value for name in _FIELDS if (value := getattr(params, name, None))}
        key = self.key(request, request.prompt)
        return msgspec.msgpack.encode(Handles(secrets.token_hex(8), _host(), key, values))

    def free(self, handles: Handles) -> None:
        """Slow. Open and drop the handles, since nothing else frees the encoder's memory."""
        params = handles.params
        tensors = [params[name] for name in _TENSOR_FIELDS if name in params]
        try:
            for handle in (*params.get("multimodal_embedding_handles", ()), *tensors):
                self._library.SharedTensorContainer.from_dict(handle).get_local_view()
        except Exception as error:  # the encoder may be gone, and its memory with it
            logger.warning("Unused embeddings could not be freed: %s", error)


def unpack_handles(ticket: Ticket) -> Handles | None:
    try:
        return msgspec.msgpack.decode(ticket.engine_state, type=Handles)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


@functools.cache
def _host() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()
