"""Refuses a graph whose workers could not serve their models together."""

import contextlib
import itertools
from pathlib import Path

from baton.errors import BatonError
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.plan.served_models import check_served
from baton.graph.spec.problems import Problems
from baton.runtime.hub import model_folder, read_model_json
from baton.runtime.model_formats import checkpoint_dtype
from baton.settings.engine_choice import builtin_reason
from baton.settings.resolve import ResolvedWorker

Traits = dict[str, object]

_UNKNOWN = object()  # only the worker's own machine can tell
_KV_CACHE_TRAITS = (
    "quantization",
    "kv-cache-dtype",
    "kv-block-size",
    "logits-processor",
    "max-seq-len",
)
# Dynamo sends no traffic to a worker that differs in these from the first of its endpoint.
_ENDPOINT_TRAITS = ("role", "max-seq-len", "tokenizer", "custom-jinja-template")


def check_compatible(plan: LaunchPlan) -> None:
    """For workers that run here it reads the model's config, so that `auto` has its value."""
    check_served(plan)
    samples: dict[tuple[str, str | None], Launch] = {}
    for launch in plan.launches:  # one replica stands for those of its group on its node
        samples.setdefault((launch.group, launch.node), launch)
    workers = [(launch, launch.worker) for launch in samples.values() if launch.worker]
    known: dict[str, Traits] = {}

    def traits(launch: Launch, worker: ResolvedWorker) -> Traits:
        if launch.name not in known:
            known[launch.name] = _traits(launch, worker, plan.context.runs_here(launch.node))
        return known[launch.name]

    problems, reported = Problems(), set[str]()
    for (first, worker), (second, other) in itertools.combinations(workers, 2):
        if worker.served_model_name != other.served_model_name or second.group in reported:
            continue
        ours, theirs = traits(first, worker), traits(second, other)
        if field := _difference(worker, other, ours, theirs):
            reported.add(second.group)
            keys = ("role",) if field == "role" else ("args", field)
            fix = "give them one role, or" if field == "role" else "make them equal, or give them"
            problems.append(
                f"{plan.graph.place('workers', second.group, *keys)}: {first.name} and "
                f"{second.name} cannot serve one model together: {field} is {ours[field]} for the "
                f"first and {theirs[field]} for the second; {fix} different served-model-names"
            )
    problems.raise_any()


def _difference(
    worker: ResolvedWorker, other: ResolvedWorker, ours: Traits, theirs: Traits
) -> str | None:
    may_differ: tuple[str, ...] = () if worker.endpoint == other.endpoint else _ENDPOINT_TRAITS
    if "encode" in (worker.role, other.role):
        may_differ += _KV_CACHE_TRAITS
    for name in ours:
        is_known = _UNKNOWN not in (ours[name], theirs[name])
        if is_known and name not in may_differ and ours[name] != theirs[name]:
            return name
    return None


def _traits(launch: Launch, worker: ResolvedWorker, runs_here: bool) -> Traits:
    settings = worker.settings
    knows_engine = runs_here or worker.engine == "trtllm" or builtin_reason(settings)
    on_cpu = worker.engine == "builtin" and settings.device == "cpu"
    auto_dtype = "float32" if on_cpu else _UNKNOWN
    traits: Traits = {
        "engine": worker.engine if knows_engine or on_cpu else _UNKNOWN,
        "model": settings.model,
        "revision": _UNKNOWN,
        "load-format": settings.load_format,
        "dtype": auto_dtype if settings.dtype == "auto" else settings.dtype,
        "quantization": settings.quantization or "none",
        "kv-cache-dtype": settings.kv_cache_dtype,
        "kv-block-size": settings.kv_block_size,
        "logits-processor": list(settings.logits_processor),
        "modality": settings.modality,
        "mm-processor-kwargs": settings.mm_processor_kwargs or {},
        "role": worker.role,
        "max-seq-len": settings.max_seq_len or _UNKNOWN,
        "tokenizer": settings.tokenizer or settings.model,
        "custom-jinja-template": _UNKNOWN,
    }
    if not runs_here:
        return traits
    folder = model_folder(settings.model, settings.revision, weights=False)
    config, template = _config(folder), settings.custom_jinja_template
    return traits | {
        # A snapshot's folder is named for its commit, which several revisions may stand for.
        "revision": folder.name,
        "dtype": _dtype(launch, worker, config),
        "max-seq-len": settings.max_seq_len or config.get("max_position_embeddings"),
        "custom-jinja-template": template and template.resolve(),
    }


def _dtype(launch: Launch, worker: ResolvedWorker, config: Traits) -> object:
    settings = worker.settings
    if settings.dtype != "auto":
        return settings.dtype
    has_gpu = launch.env.get("CUDA_VISIBLE_DEVICES") or settings.device.startswith("cuda")
    if worker.engine == "builtin" and (settings.device == "cpu" or not has_gpu):
        return "float32"
    return checkpoint_dtype(config)


def _config(folder: Path) -> Traits:
    with contextlib.suppress(BatonError):  # the worker says what is wrong
        return read_model_json(folder / "config.json")
    return {}
