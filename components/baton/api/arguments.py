"""The keywords of `LLM`, resolved as a worker resolves its flags."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from baton.api.json_values import to_json_value
from baton.contract import EngineSpec
from baton.errors import BatonError
from baton.settings.engine_args.merge import TRTLLM_NAMES
from baton.settings.resolve import ResolvedWorker, resolve
from baton.settings.schema.flags import to_argv
from baton.settings.schema.setting import settings_of
from baton.settings.worker import WorkerSettings

_ENGINE_GROUPS = ("Model", "Engine", "Batches and memory", "Parallelism")
_WORKER_ONLY = ("engine_client", "override_engine_args", "served_model_name", "modality", "trtllm")
_FLAGS = {
    name: setting.flag.removeprefix("--")
    for setting in settings_of(WorkerSettings)
    if setting.group.startswith(_ENGINE_GROUPS) or setting.name == "custom_jinja_template"
    for name in (setting.name, TRTLLM_NAMES.get(setting.name))
    if name and "." not in name and name not in _WORKER_ONLY
}
# There is no other worker to hand a request to, and no router to tell about the cache.
_STANDALONE_FLAGS = ("--disaggregation-mode=aggregated", "--no-publish-kv-events")
# An `LLM` chooses its client itself, so a worker's variable must not get several ranks refused.
_ANY_CLIENT = "--engine-client=child-process"
_FLAG_IN_TEXT = re.compile(r"(?<![\w/-])--([a-z][a-z-]+)( trtllm| builtin| exact| fast)?")


def resolve_keywords(keywords: Mapping[str, Any]) -> ResolvedWorker:
    """A keyword is a worker's flag, or else an argument of TensorRT-LLM's `LLM`."""
    given = {name: to_json_value(value, name) for name, value in keywords.items()}
    flags = {_FLAGS[name]: value for name, value in given.items() if name in _FLAGS}
    rest = {name: value for name, value in given.items() if name not in _FLAGS}
    try:
        argv = to_argv(WorkerSettings, flags, where="LLM")
        argv += [f"--override-engine-args={json.dumps(rest)}"] if rest else []
        worker = resolve([*argv, *_STANDALONE_FLAGS, _ANY_CLIENT], os.environ)
    except BatonError as error:
        raise BatonError(in_keywords(str(error))) from None
    spec = worker.spec
    if worker.engine == "builtin":
        spec = EngineSpec(spec.factory, spec.options | {"handoff": False})
    return replace(worker, spec=spec, notices=tuple(map(in_keywords, worker.notices)))


def in_keywords(message: str) -> str:
    """A message about flags, for someone who wrote keywords."""

    def keyword(found: re.Match[str]) -> str:
        name = found[1].replace("-", "_")
        if name not in _FLAGS:
            return found[0]
        return f'{name}="{found[2].strip()}"' if found[2] else name

    return _FLAG_IN_TEXT.sub(keyword, message.replace("--override-engine-args: ", ""))
