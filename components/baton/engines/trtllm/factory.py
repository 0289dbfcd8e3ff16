"""Builds the TensorRT-LLM engine from an `EngineSpec`'s options."""

import logging
import os
from typing import Any

import msgspec

from baton.contract import Emit, Engine, Request, Sampling, StartError
from baton.contract.limits import LANGUAGE_ROLES
from baton.engines.logits_processors import resolve_factories
from baton.engines.trtllm.arguments import adapt_arguments, check_arguments
from baton.engines.trtllm.description import describe, read_model_config
from baton.engines.trtllm.encoder import TrtllmEncoder
from baton.engines.trtllm.engine import TrtllmEngine, shut_down
from baton.engines.trtllm.environment import environment_defaults
from baton.engines.trtllm.image_inputs import ImageInputs
from baton.engines.trtllm.kv_events import PROBE_SALT
from baton.engines.trtllm.library import Library
from baton.engines.trtllm.options import TrtllmOptions
from baton.engines.trtllm.roles import role_refusals
from baton.engines.trtllm.sampling import sampling_keywords

logger = logging.getLogger(__name__)

_FIRST_STATS_SECONDS = 5
# The rest of an engine file is about the language model.
_ENCODER_ARGUMENTS = (
    "model",
    "revision",
    "tokenizer",
    "trust_remote_code",
    "dtype",
    "tensor_parallel_size",
    "max_batch_size",
    "max_num_tokens",
    "model_kwargs",
    "multimodal_config",
    "telemetry_config",
)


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
    if options.role == "encode":
        return _create_encoder(library, options, config, emit)
    llm = _load(library, library.LLM, adapt_arguments(options, library))
    try:
        inputs = ImageInputs(library, llm, options) if options.multimodal else None
        stats = _warm_up(library, llm)
        info = describe(llm.args, config, _pool(llm, stats), library.version)
        refusals = role_refusals(options.role, library, llm.args, info)
        info = msgspec.structs.replace(
            info, takes_images=options.multimodal, role_refusals=refusals
        )
        engine = TrtllmEngine(library, llm, info, options.logits_processors, emit, inputs)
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


def _create_encoder(
    library: Library, options: TrtllmOptions, config: dict[str, Any], emit: Emit
) -> TrtllmEncoder:
    args = adapt_arguments(options, library)
    args = {name: args[name] for name in _ENCODER_ARGUMENTS if name in args}
    encoder = _load(library, library.MultimodalEncoder, args)
    try:
        inputs = ImageInputs(library, encoder, options)
        if not inputs.takes_handles:
            raise StartError(
                f"TensorRT-LLM {library.version} cannot encode for {args['model']} on a worker of "
                "its own; leave the encode worker out"
            )
    except BaseException:
        shut_down(encoder)
        raise
    info = msgspec.structs.replace(
        describe(encoder.args, config, {}, library.version),
        takes_images=True,
        role_refusals=dict.fromkeys(LANGUAGE_ROLES, "an encode worker loads no language model"),
    )
    return TrtllmEncoder(library, encoder, inputs, info, emit)


def _load(library: Library, kind: Any, engine_args: dict[str, Any]) -> Any:
    try:
        return kind(**engine_args)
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
