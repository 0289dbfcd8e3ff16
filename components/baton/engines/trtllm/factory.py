"""Builds the TensorRT-LLM engine from an `EngineSpec`'s options."""

import contextlib
import logging
import os
from typing import Any

import msgspec

from baton.contract import Emit, Engine, EngineInfo, StartError
from baton.contract.limits import LANGUAGE_ROLES
from baton.engines.logits_processors import resolve_factories
from baton.engines.trtllm.arguments import adapt_arguments, argument_problems
from baton.engines.trtllm.capabilities import role_refusals
from baton.engines.trtllm.encoder import TrtllmEncoder
from baton.engines.trtllm.engine import TrtllmEngine, shut_down
from baton.engines.trtllm.engine_info import engine_info, longest_sequence, read_model_config
from baton.engines.trtllm.environment import environment_defaults
from baton.engines.trtllm.image_inputs import ImageInputs
from baton.engines.trtllm.iteration_stats import Stats, step_load
from baton.engines.trtllm.library import Library
from baton.engines.trtllm.options import TrtllmOptions
from baton.engines.trtllm.warm_up import warm_up

logger = logging.getLogger(__name__)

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
    if problem := next(argument_problems(options), None):
        raise StartError(problem)
    # This comes first, since a user's logits processor may import TensorRT-LLM too.
    os.environ.update(environment_defaults(os.environ, options.engine_args))
    resolve_factories(options.logits_processors)
    config = read_model_config(options.engine_args)
    library = Library()
    if options.role == "encode":
        return _create_encoder(library, options, config, emit)
    llm = _load(library, library.LLM, adapt_arguments(options, library))
    try:
        inputs = ImageInputs(library, llm, options) if options.multimodal else None
        stats = warm_up(library, llm)
        info = engine_info(llm.args, config, _pool(llm, options, stats), library.version)
        info = msgspec.structs.replace(
            info,
            takes_images=options.multimodal,
            role_refusals=role_refusals(options.role, library, llm.args, info),
            gives_prompt_logprobs=library.reports_sampled_logprob,
            update_refusal="only the built-in engine can update its weights, not TensorRT-LLM",
            reports_step_load=bool(stats) and step_load(stats[-1]) is not None,
        )
        engine = TrtllmEngine(library, llm, info, options, stats, emit, inputs)
    except BaseException:
        shut_down(llm)
        raise
    _warn_of_limits(options, info)
    return engine


def _warn_of_limits(options: TrtllmOptions, info: EngineInfo) -> None:
    if options.role == "decode" and not info.prefills_whole_context:
        logger.warning(
            "This worker cannot compute prompts of over %d tokens, so it will not serve alone, "
            "and loses such a request if its transfer fails; set enable_chunked_prefill: true",
            info.max_num_tokens,
        )
    if (tokens := longest_sequence(info)) < info.max_seq_len:
        logger.warning(
            "The KV cache holds %s tokens and is smaller than the context of %s tokens, so this "
            "worker refuses longer requests; give it more memory, or lower --max-seq-len",
            f"{tokens:,}",
            f"{info.max_seq_len:,}",
        )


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
        engine_info(encoder.args, config, {}, library.version),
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


def _pool(llm: Any, options: TrtllmOptions, stats: list[Stats]) -> dict[str, int]:
    """What the engine has allocated. `LLM.args` does not show a model's own block size."""
    has_call = hasattr(llm, "get_kv_cache_capacity")
    pool: dict[str, int] = {}
    with contextlib.suppress(Exception):  # the statistics have the same figures
        pool = llm.get_kv_cache_capacity() if has_call else {}
    pool = pool or (stats[-1].get("kvCacheStats") if stats else None) or {}
    is_given = "tokens_per_block" in (options.engine_args.get("kv_cache_config") or {})
    # Releases without that call have no defaults by model either.
    if has_call and not is_given and not pool.get("tokensPerBlock"):
        raise StartError("TensorRT-LLM does not tell its KV block size; pass --kv-block-size")
    return pool
