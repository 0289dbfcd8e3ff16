"""The engine that a rendered worker names. Under `auto`, a broken import would go unnoticed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from baton.errors import BatonError
from baton.graph.plan.context import Site
from baton.graph.plan.group_config import GroupPlan, plan_group
from baton.graph.spec.graph import Group
from baton.settings.engine_choice import EngineName
from baton.settings.schema.flags import fields_set
from baton.settings.worker import WorkerSettings


def engines_to_name(site: Site, finds_trtllm: Callable[[Group], bool]) -> dict[str, EngineName]:
    """By group, for those that leave it open and may get a GPU.

    `finds_trtllm` says whether a group's workers will have a GPU and the package.
    """
    by_model: dict[str, list[Group]] = defaultdict(list)
    plans = {group.name: _plan(site, group) for group in site.graph.groups}
    for group in site.graph.groups:
        by_model[plans[group.name].worker.served_model_name].append(group)
    engines: dict[str, EngineName] = {}
    for groups in by_model.values():
        engine = _engine_called_for([plans[group.name] for group in groups])
        if not engine and all(finds_trtllm(g) and _suits_trtllm(site, g) for g in groups):
            engine = "trtllm"
        if engine:
            engines |= {group.name: engine for group in groups if _is_open(plans[group.name])}
    return engines


def with_engine(group: Group, engine: EngineName | None) -> Group:
    return replace(group, argv=(*group.argv, f"--engine={engine}")) if engine else group


def _engine_called_for(plans: Sequence[GroupPlan]) -> EngineName | None:
    """The workers of one model must run the same engine, so one group decides for all."""
    workers = [plan.worker for plan in plans]
    if any(worker.engine == "trtllm" for worker in workers):
        return "trtllm"
    if any(w.settings.engine == "builtin" or w.settings.device == "cpu" for w in workers):
        return "builtin"
    return None


def _suits_trtllm(site: Site, group: Group) -> bool:
    try:
        _plan(site, with_engine(group, "trtllm"))
    except BatonError:
        return False
    return True


def _is_open(plan: GroupPlan) -> bool:
    names = fields_set(WorkerSettings, plan.argv, plan.environment.values)
    return "engine" not in names and plan.worker.settings.device != "cpu"


def _plan(site: Site, group: Group) -> GroupPlan:
    return plan_group(site, group, next(iter(group.nodes), None))
