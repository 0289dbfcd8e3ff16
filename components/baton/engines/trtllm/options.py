"""The adapter's options. Importing this does not import TensorRT-LLM."""

from typing import Any

import msgspec

from baton.contract import EngineRole


class TrtllmOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`EngineSpec.options` for the factory `baton.engines.trtllm.factory:create`."""

    role: EngineRole  # at the start
    engine_args: dict[str, Any]  # the keywords of `LLM(...)`, `model` included
    logits_processors: tuple[str, ...] = ()
    multimodal: bool = False
    mm_processor_kwargs: dict[str, Any] = {}
    time_requests: bool = True  # it costs time in each step, and needs enable_iter_perf_stats
