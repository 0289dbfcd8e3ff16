"""Builds the built-in engine from its options."""

import logging
from queue import Queue
from typing import Any

import msgspec
import torch

from baton.arithmetic import ceil_div
from baton.contract import Emit, Engine, EngineInfo, Layout, StartError
from baton.engines.builtin.core import BlockPool, NgramDrafter, Scheduler, Speculator
from baton.engines.builtin.engine import BuiltinEngine, InboxItem
from baton.engines.builtin.executor.cuda_graphs import StepGraphs
from baton.engines.builtin.executor.device import describe, pool_size
from baton.engines.builtin.executor.kv_cache import KVCache, KVCacheSpec
from baton.engines.builtin.executor.model_runner import ModelRunner
from baton.engines.builtin.executor.warm_up import warm_up
from baton.engines.builtin.guides.guide_process import GuideProcesses
from baton.engines.builtin.layers.fp8 import FP8
from baton.engines.builtin.models.loader import load_model, model_files, tokenizer_files
from baton.engines.builtin.models.model import Model
from baton.engines.builtin.numerics import check_numerics
from baton.engines.builtin.options import BuiltinOptions
from baton.engines.builtin.sampling.processor_builder import LogitsProcessorBuilder
from baton.engines.logits_processors import resolve_factories
from baton.errors import BatonError
from baton.transfer.agent import TransferAgent
from baton.transfer.nixl_agent import NixlError

logger = logging.getLogger(__name__)

# (batch size, token budget). On a CPU a larger budget would stall running streams for seconds.
_DEFAULT_LIMITS = {"cpu": (64, 512), "cuda": (256, 8192)}
_SHORT_STEP_TOKENS = 512  # about the fewest that keep a GPU's tensor cores busy
_MAX_DRAFT_ROWS = 128
_FIXED_ROWS = {"cpu": 12, "cuda": 200}  # as many rows take as long as reading the weights
_EXPERTS_FIXED_ROWS = 3  # in a small step, each row reads experts that no other needs
_GUIDES_AHEAD = 16  # guided requests that may get ready beside a full batch
_NO_NIXL = "NIXL cannot start ({}); check the UCX_* variables"


def create(raw_options: dict[str, Any], emit: Emit) -> Engine:
    try:
        options = msgspec.convert(raw_options, BuiltinOptions)
        if options.encode_only:
            from baton.engines.builtin.vision.factory import build_encoder

            return build_encoder(options, emit)
        return _build(options, emit)
    except msgspec.ValidationError as error:
        raise StartError(f"bad options for the built-in engine: {error}") from None
    except BatonError as error:
        raise StartError(str(error)) from None
    except NixlError as error:
        raise StartError(_NO_NIXL.format(error)) from None
    except torch.OutOfMemoryError as error:
        raise StartError(f"the model does not fit on the GPU: {error}") from None


def _build(options: BuiltinOptions, emit: Emit) -> BuiltinEngine:
    processor_factories = resolve_factories(options.logits_processors)
    vision = None
    if options.multimodal:
        from baton.engines.builtin.vision.factory import Vision

        vision = Vision(options)
    model = load_model(options)
    on_gpu = model.device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()  # what loading left behind
    if vision is not None:
        vision.warm_up()
    spec = model.kv_cache_spec(options.block_size)
    info = _warm_up_and_measure(model, spec, options)
    # The pool has been sized by now, so the check's memory does not count as a step's.
    numerics = check_numerics(model, spec, require_exact=options.numerics == "exact")
    info = msgspec.structs.replace(info, numerics=numerics)
    assert info.num_blocks is not None
    cache = KVCache(spec, info.num_blocks, model.device)
    pool = BlockPool(info.num_blocks, options.block_size)
    graphs = None
    if model.waits_for_device:
        logger.info("The model's code waits for the GPU within a step, so it gets no CUDA graphs")
    elif on_gpu and options.cuda_graphs:
        max_decodes = info.max_batch_size + _draft_rows(options, info.max_batch_size)
        graphs = StepGraphs(model, cache, max_decodes, info.max_num_tokens)
    if on_gpu:
        torch.cuda.synchronize()  # NIXL must not write into the cache before it is zeroed
    inbox: Queue[InboxItem] = Queue()
    transport, problem = _start_transport(options, cache, inbox)
    if problem is not None:
        refusals = info.role_refusals | {"prefill": problem, "decode": problem}
        info = msgspec.structs.replace(info, role_refusals=refusals)
    guides = GuideProcesses(
        model_files(options),
        tokenizer_files(options),
        info.vocab_size,
        info.max_batch_size + _GUIDES_AHEAD,
    )
    _log_summary(info, cache.blocks.nbytes)
    return BuiltinEngine(
        info,
        _scheduler(pool, info, options, model),
        ModelRunner(model, cache, graphs),
        LogitsProcessorBuilder(options.model, processor_factories),
        transport,
        inbox,
        emit,
        overlap=_overlaps(options, model),
        images=vision.image_inputs(info, inbox.put, has_nixl=problem is None) if vision else None,
        guides=guides,
    )


def _scheduler(
    pool: BlockPool, info: EngineInfo, options: BuiltinOptions, model: Model
) -> Scheduler:
    is_short = options.short_steps and model.device.type == "cuda" and not options.max_num_tokens
    short_step_tokens = _SHORT_STEP_TOKENS
    if (routing := model.config.routing) is not None:
        # Each step reads nearly every expert, so each of those needs as many rows.
        short_step_tokens = short_step_tokens * routing.num_experts // routing.top_k
    return Scheduler(
        pool,
        info.max_batch_size,
        info.max_num_tokens,
        options.prefix_caching,
        short_step_tokens if is_short else None,
        _speculator(options, info, model) if options.speculative_tokens else None,
    )


def _speculator(options: BuiltinOptions, info: EngineInfo, model: Model) -> Speculator:
    return Speculator(
        NgramDrafter(),
        options.speculative_tokens,
        _draft_rows(options, info.max_batch_size),
        _FIXED_ROWS[model.device.type] if model.config.routing is None else _EXPERTS_FIXED_ROWS,
        _overlaps(options, model),
    )


def _draft_rows(options: BuiltinOptions, max_batch_size: int) -> int:
    return min(options.speculative_tokens * max_batch_size, _MAX_DRAFT_ROWS)


def _overlaps(options: BuiltinOptions, model: Model) -> bool:
    return model.device.type == "cuda" if options.overlap is None else options.overlap


def _start_transport(
    options: BuiltinOptions, cache: KVCache, inbox: Queue[InboxItem]
) -> tuple[TransferAgent | None, str | None]:
    """The agent, or why there is none."""
    if not options.handoff:
        return None, "the engine was started without KV transfer"
    try:
        timeout = options.transfer_timeout_seconds
        return TransferAgent(cache.blocks, inbox.put, options.lease_seconds, timeout), None
    except (NixlError, ImportError) as error:
        if options.handoff != "if-possible":
            raise
        logger.warning("This worker cannot become prefill or decode: %s", _NO_NIXL.format(error))
        return None, _NO_NIXL.format(error)


def _warm_up_and_measure(model: Model, spec: KVCacheSpec, options: BuiltinOptions) -> EngineInfo:
    config, device = model.config, model.device
    default_batch_size, default_budget = _DEFAULT_LIMITS[device.type]
    max_batch_size = options.max_batch_size or default_batch_size
    max_num_tokens = options.max_num_tokens or max(default_budget, max_batch_size)
    warm_up(model, spec, max_batch_size + _draft_rows(options, max_batch_size), max_num_tokens)
    max_useful_blocks = max_batch_size * ceil_div(config.max_model_len, spec.block_size)
    name, dtype = (
        f"{config.model_type}-{model.fingerprint}",
        str(model.dtype).removeprefix("torch."),
    )
    if spec.dtype == FP8:  # a layout's type is the cache's, which then does not tell the model's
        name, dtype = f"{name}-{dtype}-hadamard", "fp8"
    return EngineInfo(
        layout=Layout(
            engine="builtin",
            model=name,
            dtype=dtype,
            block_size=spec.block_size,
            layers=spec.num_layers,
            kv_heads=spec.num_kv_heads,
            head_dim=spec.head_size,
        ),
        device=describe(device),
        vocab_size=config.vocab_size,
        max_seq_len=config.max_model_len,
        max_batch_size=max_batch_size,
        max_num_tokens=max_num_tokens,
        num_blocks=pool_size(options, device, spec.block_bytes, max_useful_blocks),
        takes_images=options.multimodal,
        role_refusals={"encode": "an encode worker has to be started as one"},
        gives_prompt_logprobs=True,
        reports_step_load=True,
    )


def _log_summary(info: EngineInfo, cache_bytes: int) -> None:
    tokens = (info.num_blocks or 0) * info.layout.block_size
    logger.info(
        "Built-in engine on %s in %s with %s numerics; the KV cache holds %s tokens (%.1f GiB%s)",
        info.device,
        info.numerics and info.numerics.dtype,
        info.numerics_mode,
        f"{tokens:,}",
        cache_bytes / 2**30,
        " of FP8" if info.layout.dtype == "fp8" else "",
    )
    if tokens < info.max_seq_len:
        logger.warning(
            "The KV cache is smaller than the context of %s tokens, so longer requests will be "
            "refused; --num-kv-blocks sets its size",
            f"{info.max_seq_len:,}",
        )
