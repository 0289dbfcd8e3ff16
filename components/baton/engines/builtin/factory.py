"""Builds the built-in engine from its options."""

import contextlib
import logging
from queue import Queue
from typing import Any

import msgspec
import torch

from baton.contract import Emit, Engine, EngineFailed, EngineInfo, Shutdown, StartError
from baton.engines.builtin.core import (
    BlockPool,
    HostCache,
    NgramDrafter,
    PauseLimit,
    Scheduler,
    Speculator,
    WatchedPool,
)
from baton.engines.builtin.engine import BuiltinEngine, CopyEnded, InboxItem
from baton.engines.builtin.executor.device import check_host_memory, rank_devices
from baton.engines.builtin.executor.host_memory import HostMemory
from baton.engines.builtin.guides.guide_process import GuideProcesses
from baton.engines.builtin.models.loader import model_config, model_files, tokenizer_files
from baton.engines.builtin.models.model import Model
from baton.engines.builtin.options import BuiltinOptions
from baton.engines.builtin.ranks.copier import RankCopier
from baton.engines.builtin.ranks.followers import Followers
from baton.engines.builtin.ranks.group import ALONE
from baton.engines.builtin.ranks.transport import RankTransport
from baton.engines.builtin.sampling.processor_builder import LogitsProcessorBuilder
from baton.engines.builtin.start import (
    Rank,
    draft_rows,
    host_cache_blocks,
    join_ranks,
    start_agent,
    start_errors,
    start_rank,
)
from baton.engines.builtin.updates.updater import WeightUpdater, update_refusal
from baton.engines.logits_processors import resolve_factories
from baton.runtime.hub import model_folder
from baton.transfer.block_parts import HeadLayout
from baton.transfer.events import TransferCrashed
from baton.transfer.joint_pulls import JointPulls

logger = logging.getLogger(__name__)

_SHORT_STEP_TOKENS = 512  # about the fewest that keep a GPU's tensor cores busy
_ROW_MULTIPLE = {"cpu": 1, "cuda": 64}  # a GPU's products take as long for fewer
_FIXED_ROWS = {"cpu": 12, "cuda": 200}  # as many rows take as long as reading the weights
_EXPERTS_FIXED_ROWS = 3  # in a small step, each row reads experts that no other needs
_GUIDES_AHEAD = 16  # guided requests that may get ready beside a full batch


def create(raw_options: dict[str, Any], emit: Emit) -> Engine:
    with start_errors():
        options = msgspec.convert(raw_options, BuiltinOptions)
        if not options.encode_only:
            with contextlib.ExitStack() as resources:
                return _build(options, emit, resources)
        if options.tensor_parallel_size > 1:
            raise StartError("an encode worker runs on one device; remove --tensor-parallel-size")
        from baton.engines.builtin.vision.factory import build_encoder

        return build_encoder(options, emit)


def _build(options: BuiltinOptions, emit: Emit, resources: contextlib.ExitStack) -> BuiltinEngine:
    processor_factories = resolve_factories(options.logits_processors)
    if options.host_cache_gb:  # before the weights take minutes
        check_host_memory(options, options.tensor_parallel_size)
    inbox: Queue[InboxItem] = Queue()
    followers = vision = None
    if options.tensor_parallel_size > 1:
        followers = resources.enter_context(_start_followers(options, emit, inbox))
    if options.multimodal:
        from baton.engines.builtin.vision.factory import Vision

        vision = Vision(options)
    ranks = ALONE if followers is None else join_ranks(options, followers.store_descriptor, 0)
    rank = start_rank(options, ranks, vision.warm_up if vision else None)
    if followers is not None:
        rank.runner.announce = followers.send_step
    copier = _start_copier(options, rank, followers, inbox, resources)
    transport, problem = _start_transport(options, rank, followers, inbox)
    info, model = rank.info, rank.model
    if problem is not None:
        refusals = info.role_refusals | {"prefill": problem, "decode": problem}
        info = msgspec.structs.replace(info, role_refusals=refusals)
    info = msgspec.structs.replace(info, update_refusal=update_refusal(options))
    updater = WeightUpdater(options, model, None if followers is None else followers.send_update)
    guides = GuideProcesses(
        model_files(options),
        tokenizer_files(options),
        info.vocab_size,
        info.max_batch_size + _GUIDES_AHEAD,
    )
    _log_summary(info, rank.cache.blocks.nbytes * ranks.size, ranks.size)
    return BuiltinEngine(
        info,
        _scheduler(options, rank, copier),
        rank.runner,
        LogitsProcessorBuilder(options.model, processor_factories),
        transport,
        inbox,
        emit,
        overlap=_overlaps(options, model),
        images=vision.image_inputs(info, inbox.put, has_nixl=problem is None) if vision else None,
        guides=guides,
        resources=resources.pop_all(),
        copy_progress=dict if copier is None else copier.thread_progress,
        updater=None if info.update_refusal else updater,
    )


def _start_followers(options: BuiltinOptions, emit: Emit, inbox: Queue[InboxItem]) -> Followers:
    def fail(cause: str) -> None:
        emit(EngineFailed(cause))
        inbox.put(Shutdown())

    # What every rank would refuse, or download, is refused or downloaded once.
    model_config(options)
    _, *devices = rank_devices(options)
    model_folder(options.model, options.revision, weights=options.load_format != "dummy")
    torch.set_num_threads(max(torch.get_num_threads() // options.tensor_parallel_size, 1))
    return Followers(options, devices, fail)


def _start_transport(
    options: BuiltinOptions, rank: Rank, followers: Followers | None, inbox: Queue[InboxItem]
) -> tuple[RankTransport | None, str | None]:
    """The transport, or why there is none."""
    pulls, spec = JointPulls(inbox.put), rank.cache.spec
    descriptor = None if followers is None else followers.words_descriptor
    agent, problem = start_agent(options, rank.cache, pulls.handle, descriptor)
    others = [] if followers is None else followers.wait_until_ready()
    if agent is None:
        return None, problem
    layout = HeadLayout(rank.info.layout.kv_heads, spec.block_bytes // spec.num_kv_heads)
    return RankTransport(agent, pulls, layout, followers, others), None


def _start_copier(
    options: BuiltinOptions,
    rank: Rank,
    followers: Followers | None,
    inbox: Queue[InboxItem],
    resources: contextlib.ExitStack,
) -> RankCopier | None:
    if not (num_blocks := host_cache_blocks(options, rank.cache.spec)):
        return None
    check_host_memory(options, num_ranks=1)  # the others may have taken their shares by now
    memory = HostMemory(
        rank.cache.blocks, num_blocks, lambda error: inbox.put(TransferCrashed(error, "host cache"))
    )
    resources.callback(memory.close)
    logger.info("The host cache holds %s tokens", f"{num_blocks * options.block_size:,}")
    size = options.tensor_parallel_size
    return RankCopier(memory, followers, size, lambda on_done: inbox.put(CopyEnded(on_done)))


def _scheduler(options: BuiltinOptions, rank: Rank, copier: RankCopier | None) -> Scheduler:
    info, model, host_cache, pause_limit = rank.info, rank.model, None, None
    pool_size = len(rank.cache.blocks), options.block_size
    pool: BlockPool
    if copier is None:
        pool = BlockPool(*pool_size)
    else:
        pool = WatchedPool(*pool_size)
        host_cache = HostCache(pool, host_cache_blocks(options, rank.cache.spec), copier)
    if options.max_pause_ms is not None:
        pause_limit = PauseLimit(options.max_pause_ms / 1e3, _ROW_MULTIPLE[model.device.type])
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
        host_cache,
        pause_limit,
    )


def _speculator(options: BuiltinOptions, info: EngineInfo, model: Model) -> Speculator:
    return Speculator(
        NgramDrafter(),
        options.speculative_tokens,
        draft_rows(options, info.max_batch_size),
        _FIXED_ROWS[model.device.type] if model.config.routing is None else _EXPERTS_FIXED_ROWS,
        _overlaps(options, model),
    )


def _overlaps(options: BuiltinOptions, model: Model) -> bool:
    return model.device.type == "cuda" if options.overlap is None else options.overlap


def _log_summary(info: EngineInfo, cache_bytes: int, num_ranks: int) -> None:
    tokens = (info.num_blocks or 0) * info.layout.block_size
    logger.info(
        "Built-in engine on %s in %s with %s numerics; the KV cache holds %s tokens (%.1f GiB%s)",
        info.device if num_ranks == 1 else f"{num_ranks} ranks, from {info.device} on,",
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
