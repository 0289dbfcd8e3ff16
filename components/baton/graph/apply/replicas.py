"""Describes a launch by all that a change of the graph, or of a file that it names, can alter."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from baton.errors import BatonError
from baton.graph.apply.messages import Replica
from baton.graph.plan.conflicts import fixed_ports
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan
from baton.runtime import hub
from baton.settings.redaction import redact
from baton.settings.resolve import ResolvedWorker

DIGEST_MARK = "#"  # begins a trait's value that is not for people to read
MODEL_FILES = "the model's files"
HAS_METRICS_PORT = "having a metrics port"
OWN_PREFILL = "the longest prompt that it computes"

_MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".tiktoken", ".py")


def describe(plan: LaunchPlan, launch: Launch) -> Replica:
    """It reads files, so a running process is described as it starts."""
    if launch.worker:
        return _worker(plan, launch, launch.worker)
    if launch.role == "frontend":
        traits = _settings(plan.frontends[launch.name]) | _variables(launch.env, launch)
    else:
        flags = (word.removeprefix("--").partition("=") for word in launch.argv)
        traits = {flag: value for flag, _, value in flags}
    return Replica(launch.name, launch.role, launch.group, launch.node or "", traits)


def _worker(plan: LaunchPlan, launch: Launch, worker: ResolvedWorker) -> Replica:
    settings, graph, hardware = worker.settings, plan.graph, plan.context.hardware
    traits = _settings(settings) | _variables(launch.group_env, launch)
    del traits["disaggregation-mode"]
    tokenizer = settings.tokenizer and _stamp(settings.tokenizer, None)
    traits |= {
        "role": worker.role,
        "engine": worker.engine,
        "model": _resolved(settings.model),
        "tokenizer": _resolved(settings.tokenizer) if settings.tokenizer else "unset",
        "served-model-name": worker.served_model_name,
        MODEL_FILES: _digest((_stamp(settings.model, settings.revision), tokenizer)),
        "nodes": ", ".join(launch.nodes),
        "gpus": _text(launch.gpus),
        HAS_METRICS_PORT: _text(not launch.env.get("DYN_SYSTEM_PORT", "").startswith("-")),
    }
    # Its model card says whether it serves without a prefill worker, which this decides.
    if worker.engine == "trtllm" and not worker.engine_args.get("enable_chunked_prefill"):
        limit = worker.engine_args.get("max_num_tokens") or "the default"
        traits |= {OWN_PREFILL: _text(limit)} if worker.role == "decode" else {}
    machines = tuple(graph.nodes[node].address for node in launch.nodes) or ("",)
    claims = {f"port {port}": 1.0 for port in fixed_ports(launch)}
    if launch.host_cache_gb and hardware and hardware.memory_bytes:
        claims["host memory"] = launch.host_cache_gb * 2**30 / len(machines) / hardware.memory_bytes
    return Replica(
        launch.name,
        launch.role,
        launch.group,
        launch.node or "",
        traits,
        model=worker.served_model_name,
        endpoint=worker.endpoint,
        suffix=launch.suffix,
        serves_alone=worker.engine == "builtin",
        machines=machines,
        gpus=launch.placement.gpus if launch.placement else (),
        gpu_share=launch.placement.share if launch.placement else 1.0,
        gpu_choices=launch.gpu_choices,
        claims=claims,
    )


def _settings(settings: Any) -> dict[str, str]:
    traits = {}
    for name, value in dataclasses.asdict(settings).items():
        flag = name.replace("_", "-")
        if isinstance(value, Path):
            if name != "dump_config_to":  # which the worker writes
                with contextlib.suppress(OSError):  # a folder has no content to compare
                    traits[f"the content of {flag}"] = _digest(value.read_bytes())
            value = os.path.realpath(value)
        # The values of `trtllm` are raw text, in which `redact` cannot tell a secret.
        is_public = name != "trtllm" and _text(redact(value, {})) == _text(value)
        traits[flag] = _text(value) if is_public else _digest(value)
    return traits


def _variables(values: Mapping[str, str], launch: Launch) -> dict[str, str]:
    public = {f"env.{name}": value for name, value in values.items()}
    hidden = {f"env.{name}": _digest(secret.value) for name, secret in launch.secrets.items()}
    return public | hidden


def _resolved(model: str) -> str:
    with contextlib.suppress(BatonError):
        return str(hub.local_folder(model) or model)
    return model


def _stamp(model: str, revision: str | None) -> object:
    """Weights are too large to hash, so their sizes and times stand for them."""
    with contextlib.suppress(BatonError, OSError):  # the check of the model says what is wrong
        if folder := hub.local_folder(model):
            files = sorted(path for path in folder.iterdir() if path.suffix in _MODEL_SUFFIXES)
            return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        if snapshot := hub.folder_on_disk(model, revision):
            return snapshot.name  # its commit
    return None


def _text(value: object) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)


def _digest(value: object) -> str:
    data = value if isinstance(value, bytes) else repr(value).encode(errors="backslashreplace")
    return DIGEST_MARK + hashlib.sha256(data).hexdigest()[:16]
