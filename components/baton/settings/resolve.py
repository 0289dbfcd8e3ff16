"""From a command line and an environment to all that a worker needs to start."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from baton.contract import EngineSpec
from baton.errors import BatonError
from baton.settings.engine_args.builtin import builtin_options
from baton.settings.engine_args.keywords import load_keywords
from baton.settings.engine_args.merge import MergedArgs, merge
from baton.settings.engine_args.trtllm import trtllm_args
from baton.settings.engine_choice import (
    EngineChoice,
    EngineName,
    check_engine_suits_settings,
    choose_engine,
)
from baton.settings.notices import worker_notices
from baton.settings.parser_names import REASONING_PARSERS, TOOL_CALL_PARSERS, parser_problem
from baton.settings.redaction import redact
from baton.settings.runtime import to_name
from baton.settings.schema.command_line import split
from baton.settings.schema.flags import fields_set, parse
from baton.settings.schema.setting import settings_of
from baton.settings.worker import WHOLE_GPU_FLAG, Role, WorkerSettings

SUFFIX_VARIABLE = "DYN_NAMESPACE_WORKER_SUFFIX"

_SPLIT_ROLES: dict[str, Role] = {"prefill": "prefill", "decode": "decode", "encode": "encode"}


@dataclass(frozen=True)
class ResolvedWorker:
    settings: WorkerSettings  # with the engine file's values, where it overrules a flag
    role: Role
    endpoint: str  # namespace.component.endpoint
    served_model_name: str
    engine: EngineName
    engine_reason: str
    notices: tuple[str, ...]  # for the log, one line each
    spec: EngineSpec

    @property
    def engine_args(self) -> dict[str, Any]:
        options = self.spec.options
        return options["engine_args"] if self.engine == "trtllm" else options


def resolve(
    argv: Sequence[str], environ: Mapping[str, str], engine: EngineChoice | None = None
) -> ResolvedWorker:
    """Raises BatonError for whatever can be found wrong without loading the model.

    Pass `engine` for a worker that is to run on another machine, so that this one is not probed.
    """
    given = parse(WorkerSettings, argv, environ, prog="python -m worker")
    role = _SPLIT_ROLES.get(given.disaggregation_mode, "aggregated")
    if given.enable_multimodal or given.modality == "multimodal" or role == "encode":
        given = dataclasses.replace(given, modality="multimodal", enable_multimodal=True)
    check_engine_suits_settings(given)
    engine = engine or choose_engine(given, environ)
    if engine.name == "trtllm" and dict(split(WorkerSettings, argv)).get(WHOLE_GPU_FLAG):
        raise BatonError(
            f"{WHOLE_GPU_FLAG} is a share of the whole GPU, which TensorRT-LLM cannot keep to; "
            "--free-gpu-memory-fraction is the KV pool's share of what the weights leave free. "
            "Use that, or --engine builtin"
        )
    given_fields = fields_set(WorkerSettings, argv, environ)
    merged = merge(given, given_fields, load_keywords(engine.keywords))
    if problem := next(_problems(merged.settings), None):
        raise BatonError(problem)
    endpoint = given.endpoint or _default_endpoint(given.namespace, role, environ)
    settings = dataclasses.replace(merged.settings, namespace=endpoint.partition(".")[0])
    spec, engine_notices = _spec(engine.name, merged, role)
    notices = [*worker_notices(settings, role, environ), *merged.notices, *engine_notices]
    if engine.import_failure:
        notices.append(
            f"{engine.import_failure}. The built-in engine serves in its place; "
            "pass --engine trtllm to make this an error, or --engine builtin to accept it"
        )
    if given.endpoint and "namespace" in given_fields and given.namespace != settings.namespace:
        notices.append(f"The endpoint dyn://{endpoint} overrules the namespace {given.namespace!r}")
    return ResolvedWorker(
        settings=settings,
        role=role,
        endpoint=endpoint,
        served_model_name=settings.served_model_name or settings.model,
        engine=engine.name,
        engine_reason=engine.reason,
        notices=tuple(redact(notices, environ)),
        spec=spec,
    )


def _problems(settings: WorkerSettings) -> Iterator[str]:
    if not settings.model.strip():
        yield "no model is given; pass --model-path with a Hugging Face name or a folder"
    for setting in settings_of(WorkerSettings):
        path = getattr(settings, setting.name)
        if setting.must_exist and path and not path.is_file():
            yield f"{setting.flag}: there is no file at {path}"
    if settings.encode_endpoint and settings.modality == "text":
        yield "--encode-endpoint is for a model that takes images; add --modality multimodal"
    for flag, name, known in (
        ("--dyn-tool-call-parser", settings.dyn_tool_call_parser, TOOL_CALL_PARSERS),
        ("--dyn-reasoning-parser", settings.dyn_reasoning_parser, REASONING_PARSERS),
    ):
        if problem := parser_problem(flag, name, known):
            yield problem


def _default_endpoint(namespace: str, role: Role, environ: Mapping[str, str]) -> str:
    # Dynamo's operator sets the suffix to keep the two sides of a rolling update apart.
    if suffix := environ.get(SUFFIX_VARIABLE, "").strip():
        try:
            namespace = f"{namespace}-{to_name(suffix)}"
        except ValueError as error:
            raise BatonError(f"{SUFFIX_VARIABLE}: {error}") from None
    return f"{namespace}.{role if role in ('prefill', 'encode') else 'backend'}.generate"


def _spec(engine: EngineName, merged: MergedArgs, role: Role) -> tuple[EngineSpec, list[str]]:
    if engine == "builtin":
        options, notices = builtin_options(merged, role)
    else:
        args, notices = trtllm_args(merged, role)
        processors = list(merged.settings.logits_processor)
        options = {"role": role, "engine_args": args, "logits_processors": processors}
        if not merged.settings.publish_metrics:
            options["time_requests"] = False
        if merged.settings.modality == "multimodal":
            kwargs = merged.settings.mm_processor_kwargs or {}
            options |= {"multimodal": True, "mm_processor_kwargs": kwargs}
    return EngineSpec(f"baton.engines.{engine}.factory:create", options), notices
