"""Refuses a graph whose workers could not serve one model together."""

import contextlib
import itertools
import json
from pathlib import Path

from baton.errors import BatonError
from baton.graph.plan import Launch, Plan
from baton.runtime.hub import model_folder
from baton.settings.resolve import ResolvedWorker

Traits = dict[str, object]


def check_compatible(plan: Plan) -> None:
    """It reads each model's config, so that `auto` equals the value that it stands for."""
    launches = [launch for launch in plan.launches if launch.role != "frontend"]
    kinds: dict[int, tuple[Launch, ResolvedWorker]] = {}  # one replica stands for its group
    for launch, worker in zip(launches, plan.workers, strict=True):
        kinds.setdefault(id(worker), (launch, worker))
    for (launch, worker), (other_launch, other) in itertools.combinations(kinds.values(), 2):
        if worker.served_model_name != other.served_model_name:
            continue
        same_endpoint = worker.endpoint == other.endpoint
        ours = _traits(launch, worker, same_endpoint)
        theirs = _traits(other_launch, other, same_endpoint)
        if field := next((name for name in ours if ours[name] != theirs[name]), None):
            raise BatonError(
                f"{launch.name} and {other_launch.name} cannot serve one model together: {field} "
                f"is {ours[field]} for the first and {theirs[field]} for the second"
            )


def _traits(launch: Launch, worker: ResolvedWorker, same_endpoint: bool) -> Traits:
    settings = worker.settings
    folder = model_folder(settings.model, settings.revision, weights=False)
    config = _config(folder)
    traits: Traits = {
        "engine": worker.engine,
        "model": settings.model,
        # A snapshot's folder is named for its commit, which several revisions may stand for.
        "revision": folder.name,
        "load-format": settings.load_format,
        "dtype": _dtype(launch, worker, config),
        "kv-block-size": settings.kv_block_size,
        "logits-processor": list(settings.logits_processor),
    }
    if same_endpoint:  # Dynamo sends no traffic to a worker that differs from the first in these
        template = settings.custom_jinja_template
        traits |= {
            "role": worker.role,
            "max-seq-len": settings.max_seq_len or config.get("max_position_embeddings"),
            "tokenizer": settings.tokenizer or settings.model,
            "custom-jinja-template": template and template.resolve(),
        }
    return traits


def _dtype(launch: Launch, worker: ResolvedWorker, config: Traits) -> object:
    settings = worker.settings
    if settings.dtype != "auto":
        return settings.dtype
    has_gpu = launch.env.get("CUDA_VISIBLE_DEVICES") or settings.device.startswith("cuda")
    if worker.engine == "builtin" and (settings.device == "cpu" or not has_gpu):
        return "float32"
    return config.get("dtype") or config.get("torch_dtype") or "float32"


def _config(folder: Path) -> Traits:
    with contextlib.suppress(OSError, ValueError, TypeError):  # the worker says what is wrong
        return dict(json.loads((folder / "config.json").read_bytes()))
    return {}
