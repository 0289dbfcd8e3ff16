"""What a worker tells the other workers of its model about itself."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec

from baton.contract import PROTOCOL_VERSION, EngineInfo
from baton.settings.resolve import ResolvedWorker
from baton.settings.worker import DECODING_ROLES


class WorkerProfile(msgspec.Struct, frozen=True):
    """Unknown fields pass, so that workers of different releases can still tell what differs."""

    model_name: str
    endpoint: str
    role: str
    handoff: dict[str, Any]  # must be equal for KV cache to move between two workers
    card: dict[str, Any]  # the model card; Dynamo ignores a worker that differs on its endpoint
    state: str = "starting"
    answers: bool = False  # whether it generates tokens for clients
    changing: bool = False  # whether it holds or wants the lock for a role change
    numerics: dict[str, Any] = {}  # the fields of the engine's `Numerics`, if it has any


def profile_of(
    worker: ResolvedWorker, info: EngineInfo, model_files: Path, serves_files: bool
) -> WorkerProfile:
    settings = worker.settings
    template = settings.custom_jinja_template
    card: dict[str, Any] = {"role": worker.role}
    handoff = {
        "protocol version": PROTOCOL_VERSION,
        "modality": settings.modality,
        "mm-processor-kwargs": settings.mm_processor_kwargs or {},
        "engine": info.layout.engine,
    }
    if worker.role != "encode":  # an encoder has no model card and no KV cache
        handoff |= msgspec.structs.asdict(info.layout)
        handoff["kv-cache-dtype"] = "fp8" if info.layout.dtype == "fp8" else "auto"
        card |= {
            "model and tokenizer path": model_files.name,
            "block_size": info.layout.block_size,
            "max_seq_len": info.max_seq_len,
            "chat template": _file_hash(template) if template else None,
            "serving alone": worker.role == "decode" and info.prefills_whole_context,
            "having a metrics port": serves_files,
        }
    # An encoder must match the model's own type, which is not always that of its cache.
    handoff["dtype"] = info.numerics.dtype if info.numerics else info.layout.dtype
    answers = worker.role in DECODING_ROLES and settings.endpoint_types != "none"
    name = worker.served_model_name
    numerics = msgspec.structs.asdict(info.numerics) if info.numerics else {}
    return WorkerProfile(
        name, worker.endpoint, worker.role, handoff, card, answers=answers, numerics=numerics
    )


def _file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def differences(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    return "; ".join(
        f"{field} is {value!r} here and {theirs[field]!r} there"
        for field, value in ours.items()
        if theirs.get(field, value) != value
    )
