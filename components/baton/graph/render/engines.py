"""The engine that a rendered worker names. Under `auto`, a broken import would go unnoticed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from baton.errors import BatonError
from baton.graph.plan.context import PlanContext
from baton.graph.plan.group_config import GroupConfig, resolve_group
from baton.graph.spec.graph import Group
from baton.settings.engine_choice import EngineName, builtin_reason
from baton.settings.schema.flags import fields_set
from baton.settings.worker import WorkerSettings


def explicit_engines(
    context: PlanContext, finds_trtllm: Callable[[Group], bool]
) -> dict[str, EngineName]:
    """By group, for those that leave it open and may get a GPU.

    `finds_trtllm` says whether a group's workers will have a GPU and the package.
    """
    by_model: dict[str, list[Group]] = defaultdict(list)
    configs = {group.name: _resolve(context, group) for group in context.graph.groups}
    for group in context.graph.groups:
        by_model[configs[group.name].worker.served_model_name].append(group)
    engines: dict[str, EngineName] = {}
    for groups in by_model.values():
        engine = _required_engine([configs[group.name] for group in groups])
        if not engine and all(
            finds_trtllm(group) and _suits_trtllm(context, group) for group in groups
        ):
            engine = "trtllm"
        if engine:
            engines |= {
                group.name: engine for group in groups if _leaves_engine_unset(configs[group.name])
            }
    return engines


def with_engine(group: Group, engine: EngineName | None) -> Group:
    return replace(group, argv=(*group.argv, f"--engine={engine}")) if engine else group


def _required_engine(configs: Sequence[GroupConfig]) -> EngineName | None:
    """The workers of one model must run the same engine, so one group decides for all."""
    if any(config.worker.engine == "trtllm" for config in configs):
        return "trtllm"
    if any(builtin_reason(config.worker.settings) for config in configs):
        return "builtin"
    return None


def _suits_trtllm(context: PlanContext, group: Group) -> bool:
    try:
        _resolve(context, with_engine(group, "trtllm"))
    except BatonError:
        return False
    return True


def _leaves_engine_unset(config: GroupConfig) -> bool:
    names = fields_set(WorkerSettings, config.argv, config.environment.values)
    return "engine" not in names and config.worker.settings.device != "cpu"


def _resolve(context: PlanContext, group: Group) -> GroupConfig:
    return resolve_group(context, group, group.first_node)
