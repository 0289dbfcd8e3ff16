"""Finds in a model's small files what would stop a worker's start, before any weights load."""

import functools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from baton.errors import BatonError
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan
from baton.runtime import hub
from baton.runtime.model_formats import refuse_other_formats, require_weights
from baton.runtime.process import ModuleError, module_output
from baton.settings.engine_choice import builtin_reason, choose_engine
from baton.settings.resolve import ResolvedWorker
from baton.worker.model_files import model_and_tokenizer, read_model_files, require_model

_ENGINE_CHECK = "baton.engines.builtin.check_config"  # a process, since it imports torch


def download_models(workers: Iterable[ResolvedWorker]) -> None:
    """A model that would be refused is refused before its weights are downloaded."""
    for worker in workers:
        settings = worker.settings
        weights = settings.load_format != "dummy"
        model = hub.model_folder(settings.model, settings.revision, weights=False)
        require_model(model, settings)
        if weights and hub.local_folder(settings.model) is None and not hub.has_weights(model):
            refuse_other_formats(settings.model, hub.hub_files(settings.model, settings.revision))
            if worker.engine == "builtin":
                _ask_builtin_engine(model, worker)
            read_model_files(*model_and_tokenizer(settings), settings)
        hub.model_folder(settings.model, settings.revision, weights=weights)


def check_models(plan: LaunchPlan, *, online: bool, for_this_machine: bool) -> list[str]:
    """Raise what a start would. Return its warnings, and what could not be checked."""
    _builtin_refusal.cache_clear()  # a supervisor asks again once the files have been mended
    notes: list[str] = []
    problems: list[str] = []
    samples = {(launch.group, launch.node): launch for launch in plan.launches}
    for launch in samples.values():
        if launch.worker is None:
            continue
        uses_builtin = functools.partial(_uses_builtin, plan, launch, for_this_machine)
        try:
            notes += _check(launch.worker, online, for_this_machine, uses_builtin)
        except BatonError as error:
            problems.append(str(error))
    if problems:
        raise BatonError("\n".join(dict.fromkeys(problems)))
    return list(dict.fromkeys(notes))


def _check(
    worker: ResolvedWorker, online: bool, is_here: bool, uses_builtin: Callable[[], bool | None]
) -> list[str]:
    settings = worker.settings
    name = settings.model
    model = _find(name, settings.revision, online, is_here)
    if model is None:
        return [_skipped("the model", name)]
    is_local = hub.local_folder(name) is not None
    if not (is_local or online or (model / "config.json").exists()):
        refuse_other_formats(name, hub.file_names(model))
        return [_skipped("the model", name)]
    require_model(model, settings)
    notes, is_builtin = [], uses_builtin()
    if is_local and not is_here:  # the worker's machine may have more in that folder
        refuse_other_formats(name, hub.file_names(model))
    elif settings.load_format != "dummy" and (is_local or online):
        files = hub.file_names(model) if is_local else hub.hub_files(name, settings.revision)
        (require_weights if is_builtin else refuse_other_formats)(name, files)
        if is_builtin and is_local:
            hub.weight_files(model)
    if is_builtin:
        _ask_builtin_engine(model, worker)
    elif is_builtin is None:
        notes.append(
            f"Skipped: whether the engine runs {name}, as the worker's machine chooses the "
            "engine; set `engine: builtin` to check that one"
        )
    source = settings.tokenizer or name
    tokenizer = model if source == name else _find(source, None, online, is_here)
    is_whole = online or hub.local_folder(source) is not None  # the cache may lack some files
    if tokenizer is None or not (is_whole or hub.has_tokenizer(tokenizer)):
        return [*notes, _skipped("the tokenizer of", source)]
    return notes + read_model_files(model, tokenizer, settings).notices


def _find(name: str, revision: str | None, online: bool, is_here: bool) -> Path | None:
    if online and (is_here or not hub.is_path(name)):
        return hub.model_folder(name, revision, weights=False)
    folder = hub.folder_on_disk(name, revision)
    # An empty folder may be where the worker's machine mounts the model.
    return folder if folder is not None and (is_here or hub.file_names(folder)) else None


def _skipped(what: str, name: str) -> str:
    way = "" if hub.is_path(name) else "; --online fetches what is needed to check it"
    return f"Skipped: {what} {name}, which is not on this machine{way}"


def _uses_builtin(plan: LaunchPlan, launch: Launch, is_here: bool) -> bool | None:
    """None if only the worker's own machine can tell."""
    assert launch.worker is not None
    settings = launch.worker.settings
    if launch.worker.engine != "builtin":
        return False
    if builtin_reason(settings) or plan.context.gpus(launch.node) == ():
        return True
    return choose_engine(settings, os.environ).name == "builtin" if is_here else None


def _ask_builtin_engine(folder: Path, worker: ResolvedWorker) -> None:
    settings = worker.settings
    multimodal = settings.modality == "multimodal"
    kwargs = settings.mm_processor_kwargs
    # The Hub's cache may hold only some of a model's small files.
    has_processor = (folder / "preprocessor_config.json").exists() and hub.has_tokenizer(folder)
    images = json.dumps(kwargs) if kwargs and has_processor and not settings.tokenizer else ""
    options = (multimodal, images, settings.max_seq_len, settings.model_impl, settings.quantization)
    # An engine file may give the expert groups by their size, so the settings may lack them.
    sizes = (settings.tensor_parallel_size, worker.engine_args["expert_parallel_size"])
    if problem := _builtin_refusal(folder, settings.model, options + sizes):
        raise BatonError(problem)


@functools.cache  # most groups of a graph share their model
def _builtin_refusal(folder: Path, name: str, options: tuple[object, ...]) -> str | None:
    try:
        output = module_output(_ENGINE_CHECK, stdin=json.dumps([str(folder), name, *options]))
    except ModuleError as cause:
        return f"the built-in engine failed as it read the config of {name}: {cause}"
    refusal: str | None = json.loads(output.splitlines()[-1])
    return refusal
