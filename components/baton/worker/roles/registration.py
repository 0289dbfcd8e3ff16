"""What a worker tells Dynamo about itself: its role, its model and its limits."""

import asyncio
import functools
import json
import logging
import operator
from pathlib import Path

from dynamo.llm import (
    ModelInput,
    ModelRuntimeConfig,
    ModelType,
    WorkerType,
    register_model,
    unregister_model,
)
from dynamo.runtime import Endpoint

from baton.contract import EngineInfo
from baton.errors import BatonError
from baton.settings.resolve import ResolvedWorker
from baton.settings.worker import Role, WorkerSettings
from baton.worker.frontend_files import as_plain_text
from baton.worker.parsers import Parsers

logger = logging.getLogger(__name__)

_WORKER_TYPES = {
    "aggregated": WorkerType.Aggregated,
    "prefill": WorkerType.Prefill,
    "decode": WorkerType.Decode,
}
_CARD_SECONDS = 0.2  # for frontends to see that a model card is gone
_MODEL_TYPES = {
    "chat": ModelType.Chat,
    "completions": ModelType.Completions,
    "none": ModelType.Empty,
}


async def register_model_card(
    endpoint: Endpoint,
    worker: ResolvedWorker,
    info: EngineInfo,
    model_files: Path,
    parsers: Parsers,
) -> None:
    settings = worker.settings
    kinds = "none" if worker.role == "prefill" else settings.endpoint_types
    template = settings.custom_jinja_template
    try:
        await register_model(
            ModelInput.Tokens,
            functools.reduce(operator.or_, (_MODEL_TYPES[kind] for kind in kinds.split(","))),
            endpoint,
            str(model_files),
            worker.served_model_name,
            worker_type=_WORKER_TYPES[worker.role],
            needs=roles_needed(worker.role, info),
            kv_cache_block_size=info.layout.block_size,
            runtime_config=runtime_config(settings, info, parsers),
            custom_template_path=None
            if template is None
            else str(as_plain_text(template.absolute())),
        )
    except Exception as error:  # Dynamo raises no narrower type
        raise BatonError(f"Dynamo cannot register the model in {model_files}: {error}") from None


async def deregister_endpoint(endpoint: Endpoint, role: Role) -> None:
    try:
        if role != "encode":
            # While the last worker of a role has a model card but no instance, every request fails.
            await unregister_model(endpoint)
            await asyncio.sleep(_CARD_SECONDS)
    except Exception as error:  # Dynamo raises no narrower type; there may be no card
        logger.warning("Cannot withdraw the model card: %s", error)
    await endpoint.unregister_endpoint_instance()


def roles_needed(role: Role, info: EngineInfo) -> list[list[WorkerType]]:
    """The model is served when all the roles in any one of these lists are present."""
    if role == "prefill":
        # Beside aggregated workers alone it is idle, which must not keep them from serving.
        return [[WorkerType.Decode], [WorkerType.Aggregated]]
    if role == "decode":
        alone = [[WorkerType.Decode]] if info.prefills_whole_context else []
        return [[WorkerType.Prefill], *alone]
    return []


def runtime_config(
    settings: WorkerSettings, info: EngineInfo, parsers: Parsers
) -> ModelRuntimeConfig:
    config = ModelRuntimeConfig()
    config.context_length = info.max_seq_len
    if info.num_blocks is not None:
        config.total_kv_blocks = info.num_blocks
    config.max_num_seqs = info.max_batch_size
    config.max_num_batched_tokens = info.max_num_tokens
    config.data_parallel_size = info.data_parallel_size
    config.kv_event_publishing_enabled = settings.publish_kv_events
    config.enable_local_indexer = settings.publish_kv_events
    config.tool_call_parser = parsers.tool_call
    config.reasoning_parser = parsers.reasoning
    config.exclude_tools_when_tool_choice_none = settings.exclude_tools_when_tool_choice_none
    config.set_structural_tag(settings.dyn_structural_tag)
    if (thinking := settings.dyn_default_thinking_mode) is not None:
        config.set_engine_specific("default_thinking_mode", json.dumps(thinking))
    # `context_length` only informs. This makes the frontend refuse a request that is too long.
    budget = {
        "combined_limit": info.max_seq_len,
        "reject_prompt_overflow": True,
        "reject_total_overflow": True,
    }
    config.set_engine_specific("token_budget", json.dumps(budget))
    return config
