"""What each rank of an engine does at its start, in step with the others."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from baton.arithmetic import ceil_div
from baton.contract import EngineInfo, Layout, StartError
from baton.engines.builtin.executor.cuda_graphs import StepGraphs
from baton.engines.builtin.executor.device import choose_device, describe, pool_size
from baton.engines.builtin.executor.kv_cache import KVCache, KVCacheSpec
from baton.engines.builtin.executor.model_runner import ModelRunner
from baton.engines.builtin.executor.warm_up import warm_up
from baton.engines.builtin.layers.fp8 import FP8
from baton.engines.builtin.models.loader import load_model
from baton.engines.builtin.models.model import Model
from baton.engines.builtin.numerics import check_numerics
from baton.engines.builtin.options import BuiltinOptions
from baton.engines.builtin.ranks.collectives import join
from baton.engines.builtin.ranks.group import ALONE, RankGroup
from baton.errors import BatonError
from baton.transfer.agent import TransferAgent
from baton.transfer.events import TransferCrashed, TransferEvent
from baton.transfer.nixl_agent import NixlError

logger = logging.getLogger(__name__)

# (batch size, token budget). On a CPU a larger budget would stall running streams for seconds.
_DEFAULT_LIMITS = {"cpu": (64, 512), "cuda": (256, 8192)}
_MAX_DRAFT_ROWS = 128
_NO_NIXL = "NIXL cannot start ({}); check the UCX_* variables"


class Rank(NamedTuple):
    info: EngineInfo
    model: Model
    cache: KVCache
    runner: ModelRunner


@contextlib.contextmanager
def start_errors() -> Iterator[None]:
    """Raise what a user can act on as `StartError`."""
    try:
        yield
    except msgspec.ValidationError as error:
        raise StartError(f"bad options for the built-in engine: {error}") from None
    except BatonError as error:
        raise StartError(str(error)) from None
    except NixlError as error:
        raise StartError(_NO_NIXL.format(error)) from None
    except torch.OutOfMemoryError as error:
        raise StartError(f"the model does not fit on the GPU: {error}") from None


def join_ranks(options: BuiltinOptions, store_descriptor: int, rank: int) -> RankGroup:
    size, device = options.tensor_parallel_size, choose_device(options.device)
    store = Path(f"/proc/self/fd/{store_descriptor}")
    return join(store, rank, size, device, options.numerics != "fast", options.ranks_share_device)


def start_rank(
    options: BuiltinOptions,
    ranks: RankGroup = ALONE,
    after_loading: Callable[[], None] | None = None,
) -> Rank:
    """The memory that `after_loading` takes is left out of the pool."""
    model = load_model(options, ranks=ranks)
    on_gpu = model.device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()  # what loading left behind
    if after_loading is not None:
        after_loading()
    spec = model.kv_cache_spec(options.block_size)
    info = _warm_up_and_measure(model, spec, options)
    # The pool has been sized by now, so the check's memory does not count as a step's.
    numerics = check_numerics(
        model,
        spec,
        require_exact=options.numerics == "exact",
        expert_groups=options.expert_parallel_size,
    )
    assert info.num_blocks is not None
    cache = KVCache(spec, info.num_blocks, model.device)
    graphs = None
    if model.waits_for_device:
        logger.info("The model's code waits for the GPU within a step, so it gets no CUDA graphs")
    elif on_gpu and options.cuda_graphs:
        max_decodes = info.max_batch_size + draft_rows(options, info.max_batch_size)
        graphs = StepGraphs(model, cache, max_decodes, info.max_num_tokens)
    if on_gpu:
        torch.cuda.synchronize()  # NIXL must not write into the cache before it is zeroed
    info = msgspec.structs.replace(info, numerics=numerics)
    return Rank(info, model, cache, ModelRunner(model, cache, graphs))


def start_agent(
    options: BuiltinOptions,
    cache: KVCache,
    post: Callable[[TransferEvent | TransferCrashed], None],
    words_descriptor: int | None,
) -> tuple[TransferAgent | None, str | None]:
    """The agent, or why there is none."""
    if not options.handoff:
        return None, "the engine was started without KV transfer"
    seconds = (options.lease_seconds, options.transfer_timeout_seconds)
    max_parts = cache.spec.num_kv_heads
    try:
        return TransferAgent(cache.blocks, post, *seconds, words_descriptor, max_parts), None
    except (NixlError, ImportError) as error:
        if options.handoff != "if-possible":
            raise
        logger.warning("This worker cannot become prefill or decode: %s", _NO_NIXL.format(error))
        return None, _NO_NIXL.format(error)


def host_cache_blocks(options: BuiltinOptions, spec: KVCacheSpec) -> int:
    block_bytes = spec.block_bytes * options.tensor_parallel_size
    num_blocks = int(options.host_cache_gb * 2**30) // block_bytes
    if options.host_cache_gb and num_blocks < 1:
        raise StartError(
            f"--host-cache-gb is {options.host_cache_gb:g}, but one block of this model takes "
            f"{block_bytes / 2**30:.2g} GiB"
        )
    return num_blocks


def draft_rows(options: BuiltinOptions, max_batch_size: int) -> int:
    return min(options.speculative_tokens * max_batch_size, _MAX_DRAFT_ROWS)


def _warm_up_and_measure(model: Model, spec: KVCacheSpec, options: BuiltinOptions) -> EngineInfo:
    config, device = model.config, model.device
    default_batch_size, default_budget = _DEFAULT_LIMITS[device.type]
    max_batch_size = options.max_batch_size or default_batch_size
    max_num_tokens = options.max_num_tokens or max(default_budget, max_batch_size)
    warm_up(model, spec, max_batch_size + draft_rows(options, max_batch_size), max_num_tokens)
    max_useful_blocks = max_batch_size * ceil_div(config.max_model_len, spec.block_size)
    num_blocks = pool_size(options, device, spec.block_bytes, max_useful_blocks)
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
            kv_heads=config.num_kv_heads,
            head_dim=spec.head_size,
        ),
        device=describe(device),
        vocab_size=config.vocab_size,
        max_seq_len=config.max_model_len,
        max_batch_size=max_batch_size,
        max_num_tokens=max_num_tokens,
        num_blocks=int(model.ranks.gather(torch.tensor(num_blocks, device=device)).min()),
        takes_images=options.multimodal,
        role_refusals={"encode": "an encode worker has to be started as one"},
        gives_prompt_logprobs=True,
        reports_step_load=True,
    )
