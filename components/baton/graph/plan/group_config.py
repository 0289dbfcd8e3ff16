"""The flags and settings of a group's workers on one node."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from baton.errors import BatonError
from baton.graph.plan.context import Environment, PlanContext
from baton.graph.plan.hardware import listed_gpus
from baton.graph.plan.namespaces import in_own_namespace
from baton.graph.spec.graph import Group
from baton.settings.engine_choice import EngineChoice, builtin_reason, choose_engine
from baton.settings.resolve import ResolvedWorker, resolve
from baton.settings.schema.flags import fields_set, parse
from baton.settings.schema.setting import settings_of
from baton.settings.worker import WorkerSettings

_BUILTIN = EngineChoice("builtin", "the graph alone does not call for TensorRT-LLM")
_TRTLLM = EngineChoice("trtllm", "the graph calls for it")
_PARSERS = ("dyn_tool_call_parser", "dyn_reasoning_parser")


@dataclass(frozen=True)
class GroupConfig:
    argv: tuple[str, ...]
    environment: Environment
    worker: ResolvedWorker
    gpus: int | None  # of one worker, on all its nodes. None: one if the node has any


def resolve_group(context: PlanContext, group: Group, node: str | None) -> GroupConfig:
    environment = context.environment(node).overridden_by(group.env, group.secrets)
    environment = in_own_namespace(context, group, environment)
    environ = context.environ_with(environment)
    argv = (*context.model_argv(group), f"--disaggregation-mode={group.role}", *group.argv)
    if group.gpus == 0 and "device" not in fields_set(WorkerSettings, argv, {}):
        argv += ("--device=cpu",)
    argv += _encoder_argv(context, group, argv, environ)
    argv += _parser_argv(context, group, argv, environ)
    given = parse(WorkerSettings, argv, environ)
    names = fields_set(WorkerSettings, argv, environ)
    *earlier, last = _engines(context, group, node, given, environ)
    remote_files = () if context.is_here(node) else _remote_files(given)

    def with_engine(engine: EngineChoice) -> GroupConfig:
        full = argv + _span_argv(group, engine)
        knows_ranks = "extra_engine_args" not in remote_files
        may_set_size = (group.gpus or 0) > 1 and knows_ranks and "tensor_parallel_size" not in names
        if may_set_size and not _has_ranks(full, environ, engine, remote_files):
            full += (f"--tensor-parallel-size={group.gpus}",)
        worker = _resolve(full, environ, engine, remote_files)
        gpus = _gpus(group, worker) if knows_ranks or not group.gpus else group.gpus
        if _ranks_fall_back_to_cpu(context, group, node, worker):
            gpus = 0
        if group.nodes_per_worker > 1:
            full += _per_node_argv(group, worker, gpus)
        return GroupConfig(full, environment, worker, gpus)

    for engine in earlier:
        try:
            return with_engine(engine)
        except BatonError:
            continue
    return with_engine(last)


def _engines(
    context: PlanContext,
    group: Group,
    node: str | None,
    given: WorkerSettings,
    environ: Mapping[str, str],
) -> list[EngineChoice]:
    """The engines that the workers may turn out to run."""
    if context.runs_here(node):
        return [choose_engine(given, environ)]
    if given.engine == "trtllm":
        return [_TRTLLM]
    # A group that wants GPUs on a node with none should get that error, and not its engine's.
    wants_gpus = group.gpus or given.pipeline_parallel_size > 1
    runs_on_cpu = context.gpus(node) == () and not wants_gpus
    if builtin_reason(given) or runs_on_cpu:
        return [_BUILTIN]
    return [_BUILTIN, _TRTLLM]


def _remote_files(given: WorkerSettings) -> tuple[str, ...]:
    """The settings that name files which only the worker's own node can check."""
    files = [setting.name for setting in settings_of(WorkerSettings) if setting.must_exist]
    if given.extra_engine_args and not given.extra_engine_args.is_file():
        files.append("extra_engine_args")
    return tuple(files)


def _resolve(
    argv: Sequence[str],
    environ: Mapping[str, str],
    engine: EngineChoice,
    remote_files: Sequence[str],
) -> ResolvedWorker:
    left_out = [setting for setting in settings_of(WorkerSettings) if setting.name in remote_files]
    flags = tuple(f"{flag}=" for setting in left_out for flag in setting.flags)
    unset = {variable: "" for setting in left_out for variable in setting.env}
    return resolve(
        [word for word in argv if not word.startswith(flags)], {**environ, **unset}, engine
    )


def _encoder_argv(
    context: PlanContext, group: Group, argv: Sequence[str], environ: Mapping[str, str]
) -> tuple[str, ...]:
    """Point the workers of an encode group's model at it, and have them cut images as it does."""
    if group.role == "encode":
        return ()
    own = parse(WorkerSettings, argv, environ)
    for other in context.graph.groups:
        if other.role != "encode":
            continue
        try:
            encoder = resolve_group(replace(context, dry_run=True), other, other.first_node).worker
        except BatonError:
            continue  # that group reports it
        if encoder.served_model_name != (own.served_model_name or own.model):
            continue
        flags = {"modality": "multimodal", "encode_endpoint": f"dyn://{encoder.endpoint}"}
        if encoder.settings.mm_processor_kwargs is not None:
            flags["mm_processor_kwargs"] = json.dumps(encoder.settings.mm_processor_kwargs)
        names = fields_set(WorkerSettings, argv, environ)
        unset = [name for name in flags if name not in names]
        return tuple(f"--{name.replace('_', '-')}={flags[name]}" for name in unset)
    return ()


def _parser_argv(
    context: PlanContext, group: Group, argv: Sequence[str], environ: Mapping[str, str]
) -> tuple[str, ...]:
    """A parser that any group names is the model's. The frontend reads none from prefill."""
    if group.role == "encode":
        return ()
    own, found = parse(WorkerSettings, argv, environ), dict[str, str]()
    for other in context.graph.groups:
        try:
            environment = context.environment(other.first_node).overridden_by(other.env, {})
            other_argv = (*context.model_argv(other), *other.argv)
            theirs = parse(WorkerSettings, other_argv, context.environ_with(environment))
        except BatonError:
            continue  # that group reports it
        if (theirs.served_model_name or theirs.model) == (own.served_model_name or own.model):
            unset = [name for name in _PARSERS if not getattr(own, name)]
            found = {name: value for name in unset if (value := getattr(theirs, name))} | found
    return tuple(f"--{name.replace('_', '-')}={value}" for name, value in found.items())


def _span_argv(group: Group, engine: EngineChoice) -> tuple[str, ...]:
    if group.nodes_per_worker == 1:
        return ()
    if engine.name == "builtin":
        raise BatonError(
            f"the built-in engine keeps its ranks on one machine, so a worker cannot span "
            f"{group.nodes_per_worker} nodes; use TensorRT-LLM, or `replicas` in place of "
            f"`nodes-per-worker`{_import_failure(engine)}"
        )
    return ("--engine=trtllm",)


def _import_failure(engine: EngineChoice) -> str:
    return f". {engine.import_failure}" if engine.import_failure else ""


def _per_node_argv(group: Group, worker: ResolvedWorker, gpus: int | None) -> tuple[str, ...]:
    span = group.nodes_per_worker
    if not gpus or gpus % span:
        raise BatonError(f"set `gpus` to a multiple of {span}, the nodes that each worker spans")
    if worker.settings.gpus_per_node not in (None, gpus // span):
        raise BatonError(
            f"gpus-per-node is {worker.settings.gpus_per_node}, but {gpus} GPUs on {span} nodes "
            f"make {gpus // span}; remove it"
        )
    return (f"--gpus-per-node={gpus // span}",)


def _ranks(worker: ResolvedWorker) -> int:
    settings = worker.settings
    cp_size = worker.engine_args.get("context_parallel_size") if worker.engine == "trtllm" else 1
    return settings.tensor_parallel_size * settings.pipeline_parallel_size * int(cp_size or 1)


def _has_ranks(
    argv: Sequence[str],
    environ: Mapping[str, str],
    engine: EngineChoice,
    remote_files: Sequence[str],
) -> bool:
    """Whether the settings give a worker several ranks without the help of `gpus`."""
    try:
        return _ranks(_resolve(argv, environ, engine, remote_files)) > 1
    except BatonError:  # expert groups need the ranks first, and any other mistake comes again
        return False


def _ranks_fall_back_to_cpu(
    context: PlanContext, group: Group, node: str | None, worker: ResolvedWorker
) -> bool:
    """The built-in engine's ranks do, where nothing asks for a GPU and there is none at all."""
    own = group.env.get("CUDA_VISIBLE_DEVICES")
    visible = context.gpus(node) if own is None else listed_gpus(own)
    takes_any = worker.engine == "builtin" and worker.settings.device == "auto" and not group.gpus
    return takes_any and _ranks(worker) > 1 and visible == ()


def _gpus(group: Group, worker: ResolvedWorker) -> int | None:
    device, ranks = worker.settings.device, _ranks(worker)
    needed = 0 if device == "cpu" else ranks
    if group.gpus not in (None, needed):
        by_size = needed and group.gpus
        cause = f"its parallel sizes multiply to {ranks}" if by_size else f"its device is {device}"
        raise BatonError(f"`gpus` is {group.gpus}, but {cause}; change one of them")
    return group.gpus if needed == 1 else needed
