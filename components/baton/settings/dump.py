"""The JSON of `--dry-run` and `--dump-config-to`."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from baton.errors import BatonError
from baton.settings.redaction import redact
from baton.settings.resolve import ResolvedWorker


def dump_json(worker: ResolvedWorker, environ: Mapping[str, str]) -> str:
    report = {
        "role": worker.role,
        "endpoint": f"dyn://{worker.endpoint}",
        "served_model_name": worker.served_model_name,
        "engine": worker.engine,
        "engine_reason": worker.engine_reason,
        "notices": worker.notices,
        "settings": _settings(worker),
        "engine_args": worker.engine_args,
    }
    return json.dumps(redact(report, environ), indent=2)


def write_dump(worker: ResolvedWorker, environ: Mapping[str, str]) -> None:
    """Honour `--dump-config-to`, if it is given."""
    path = worker.settings.dump_config_to
    if path is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dump_json(worker, environ) + "\n", encoding="utf-8")
    except OSError as error:
        raise BatonError(f"--dump-config-to: cannot write {path}: {error.strerror}") from None


def _settings(worker: ResolvedWorker) -> dict[str, Any]:
    fields = dataclasses.asdict(worker.settings)
    # Their values are raw text that may hold a secret. `engine_args` shows what became of them.
    fields["trtllm"] = [key for key, _ in worker.settings.trtllm]
    return {name: str(v) if isinstance(v, Path) else v for name, v in fields.items()}
