"""The adapter's options. Importing this does not import TensorRT-LLM."""

from typing import Any, Literal

import msgspec


class TrtllmOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`EngineSpec.options` for the factory `baton.engines.trtllm.factory:create`."""

    role: Literal["prefill", "decode", "aggregated"]
    engine_args: dict[str, Any]  # the keywords of `LLM(...)`, `model` included
    logits_processors: tuple[str, ...] = ()
