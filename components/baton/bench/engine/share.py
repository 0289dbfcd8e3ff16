"""Builds an engine of rank 0's share of a model, with no other ranks. Its answers mean nothing."""

from pathlib import Path
from queue import Queue
from typing import Any

import msgspec

from baton.bench.engine.results import Share
from baton.contract import Emit, Engine
from baton.engines.builtin.core import BlockPool, Scheduler
from baton.engines.builtin.engine import BuiltinEngine
from baton.engines.builtin.options import BuiltinOptions
from baton.engines.builtin.ranks.group import RankGroup
from baton.engines.builtin.sampling.processor_builder import LogitsProcessorBuilder
from baton.engines.builtin.start import Rank, start_errors, start_rank
from baton.engines.logits_processors import resolve_factories


def create(raw_options: dict[str, Any], emit: Emit) -> Engine:
    """The `Share` goes to the file `share_file`, since the contract has no message for it."""
    with start_errors():
        options = msgspec.convert(raw_options["engine"], BuiltinOptions)
        rank = start_rank(options, RankGroup(0, options.tensor_parallel_size))
    Path(raw_options["share_file"]).write_bytes(msgspec.json.encode(_describe(rank)))
    pool = BlockPool(len(rank.cache.blocks), options.block_size)
    return BuiltinEngine(
        rank.info,
        Scheduler(pool, rank.info.max_batch_size, rank.info.max_num_tokens),
        rank.runner,
        LogitsProcessorBuilder(options.model, resolve_factories(())),
        None,
        Queue(),
        emit,
        overlap=rank.model.device.type == "cuda",
    )


def _describe(rank: Rank) -> Share:
    config = rank.model.config
    return Share(
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        dtype=str(rank.model.dtype).removeprefix("torch."),
        kv_heads=rank.cache.spec.num_kv_heads,
        kv_pool_bytes=rank.cache.blocks.nbytes,
    )
