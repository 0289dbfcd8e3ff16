"""Every flag of `baton serve`: a worker's, and those that concern the whole graph."""

# ruff: noqa: RUF009 (`setting` returns a dataclass field, not a shared default)

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from baton.errors import BatonError
from baton.frontend.settings import FrontendSettings
from baton.gateways.settings import API_KEY_VARIABLE, GatewaySettings
from baton.graph.spec.graph import MAX_REPLICAS
from baton.settings.other_servers import SERVER_FLAGS
from baton.settings.schema.setting import UnsupportedFlags, setting
from baton.settings.worker import WorkerSettings

_GROUP = "Server"


def _like(cls: Any, name: str, **changes: Any) -> Any:
    field = cls.__dataclass_fields__[name]
    declared = dataclasses.replace(field.metadata["setting"], group=_GROUP, **changes)
    return dataclasses.field(default=field.default, metadata={"setting": declared})


@dataclass(frozen=True, kw_only=True)
class ServeSettings(WorkerSettings):
    """Serve one model with no graph file, until Ctrl-C."""

    positional: ClassVar[str] = "model"
    unsupported_flags: ClassVar[tuple[UnsupportedFlags, ...]] = tuple(
        flags for flags in WorkerSettings.unsupported_flags if flags not in SERVER_FLAGS
    )

    host: str = _like(FrontendSettings, "host")
    port: int = _like(FrontendSettings, "port")
    split: bool | None = setting(
        None,
        "Run prefill and decode on separate workers. By default it does if `--replicas` is not "
        "given, and each of the two can have GPUs of its own.",
        group=_GROUP,
    )
    replicas: int | None = setting(
        None,
        "How many workers of each role. By default 1.",
        group=_GROUP,
        borrowed=("--data-parallel-size", "--dp-size", "--dp"),
        minimum=1,
        maximum=MAX_REPLICAS,
    )
    # With vLLM's variable ignored, a server that its user believes guarded would be open.
    api_key: str | None = _like(GatewaySettings, "api_key", env=(API_KEY_VARIABLE, "VLLM_API_KEY"))
    tls_cert_path: Path | None = _like(
        GatewaySettings, "tls_cert_path", borrowed=("--ssl-certfile",)
    )
    tls_key_path: Path | None = _like(GatewaySettings, "tls_key_path", borrowed=("--ssl-keyfile",))
    state_dir: Path | None = _like(WorkerSettings, "state_dir")
    log_json: bool = _like(WorkerSettings, "log_json")
    log_requests: bool = _like(WorkerSettings, "log_requests", borrowed=("--enable-log-requests",))
    dry_run: bool = _like(WorkerSettings, "dry_run", help="Print the graph as YAML, and exit.")

    def __post_init__(self) -> None:
        if not self.model.strip():
            raise BatonError("name a model, as in `baton serve Qwen/Qwen3-0.6B`")

    @property
    def is_guarded(self) -> bool:
        return bool(self.api_key or self.tls_cert_path or self.tls_key_path)
