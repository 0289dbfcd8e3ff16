"""Builds the TensorRT-LLM engine from an `EngineSpec`'s options."""

import logging
import os
from typing import Any

import msgspec

from baton.contract import Emit, Engine, Request, Sampling, StartError
from baton.engines.logits_processors import resolve_factories
from baton.engines.trtllm.arguments import adapt_arguments, check_arguments
from baton.engines.trtllm.description import describe, read_model_config
from baton.engines.trtllm.engine import TrtllmEngine, shut_down
from baton.engines.trtllm.environment import environment_defaults
from baton.engines.trtllm.kv_events import PROBE_SALT
from baton.engines.trtllm.library import Library
from baton.engines.trtllm.options import TrtllmOptions
from baton.engines.trtllm.sampling import sampling_keywords

logger = logging.getLogger(__name__)

_FIRST_STATS_SECONDS = 5


def create(raw_options: dict[str, Any], emit: Emit) -> Engine:
    try:
        options = msgspec.convert(raw_options, TrtllmOptions)
    except msgspec.ValidationError as error:
        raise StartError(f"the TensorRT-LLM adapter's options are invalid: {error}") from None
    check_arguments(options)
    # First of all, since a user's logits processor may import TensorRT-LLM too.
    os.environ.update(environment_defaults(os.environ, options.engine_args))
    resolve_factories(options.logits_processors)
    config = read_model_config(options.engine_args)
    library = Library()
    llm = _load(library, adapt_arguments(options, library))
    try:
        stats = _warm_up(library, llm)
        info = describe(llm.args, config, _pool(llm, stats), library.version)
        engine = TrtllmEngine(library, llm, info, options.logits_processors, emit)
    except BaseException:
        shut_down(llm)
        raise
    engine.note_iterations(stats)
    if options.role == "decode" and not info.prefills_whole_context:
        logger.warning(
            "This worker cannot compute prompts of over %d tokens, so it will not serve alone, "
            "and loses such a request if its transfer fails; set enable_chunked_prefill: true",
            info.max_num_tokens,
        )
    return engine


def _load(library: Library, engine_args: dict[str, Any]) -> Any:
    try:
        return library.LLM(**engine_args)
    except (ValueError, RuntimeError, OSError) as error:
        logger.debug("TensorRT-LLM did not start", exc_info=True)
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise StartError(f"TensorRT-LLM {library.version} did not start: {error}{cause}") from None


def _warm_up(library: Library, llm: Any) -> list[dict[str, Any]]:
    """Prove that the engine answers, and return its statistics, which begin with a request."""
    request = Request("", (1,), Sampling(temperature=0))
    params = library.SamplingParams(max_tokens=1, **sampling_keywords(request, choice=0))
    try:
        llm.generate_async(list(request.prompt), params, cache_salt=PROBE_SALT).result()
    except (ValueError, RuntimeError) as error:
        raise StartError(f"TensorRT-LLM loaded, but failed its first request: {error}") from None
    return llm.get_stats(timeout=_FIRST_STATS_SECONDS) if llm.args.enable_iter_perf_stats else []


def _pool(llm: Any, stats: list[dict[str, Any]]) -> dict[str, int]:
    capacity = llm.get_kv_cache_capacity() if hasattr(llm, "get_kv_cache_capacity") else None
    return capacity or (stats[-1].get("kvCacheStats") if stats else None) or {}
