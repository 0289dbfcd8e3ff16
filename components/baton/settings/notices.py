"""What a worker says about flags and variables that do something else than their user expects."""

from collections.abc import Iterator, Mapping

from baton.settings.schema.setting import settings_of
from baton.settings.schema.suggestions import suggestion
from baton.settings.worker import Role, WorkerSettings

_UNREAD_VARIABLES = {
    "DYN_ROUTER_MODE": "routing is set on the frontend",
    "DYN_ENABLE_TEST_LOGITS_PROCESSOR": "use --logits-processor",
    "DYN_SNAPSHOT_CONTROL_DIR": "Baton takes no snapshots",
    "DYN_TOPOLOGY_ENABLED": "Baton publishes no topology",
}


def worker_notices(
    settings: WorkerSettings, role: Role, environ: Mapping[str, str]
) -> Iterator[str]:
    if settings.migration_limit is not None:
        yield (
            "--migration-limit is the frontend's setting, and has no effect on a worker; start "
            f"`python -m baton.frontend --migration-limit {settings.migration_limit}`"
        )
    if settings.disaggregation_strategy or settings.next_endpoint:
        yield _older_routing(settings)
    if role == "aggregated" and (settings.kv_lease_seconds or settings.kv_transfer_timeout_seconds):
        yield (
            "An aggregated worker moves no KV cache, so leases and transfer timeouts apply only "
            "to images, or after a change of role"
        )
    if role == "encode" and settings.encode_endpoint:
        yield "--encode-endpoint has no effect on an encode worker, which listens at --endpoint"
    yield from _unread_variables(environ)


def _older_routing(settings: WorkerSettings) -> str:
    flags = {
        "--disaggregation-strategy": settings.disaggregation_strategy,
        "--next-endpoint": settings.next_endpoint,
    }
    given = " and ".join(f"{flag} {value}" for flag, value in flags.items() if value)
    notice = (
        f"{given} became today's routing: the frontend's prefill router calls a prefill worker and "
        f"then a decode worker of namespace {settings.namespace!r}, with no standalone router"
    )
    if settings.next_endpoint and not settings.next_endpoint.startswith(f"{settings.namespace}."):
        notice += "; the next endpoint lies in another, so move both workers into one"
    return notice


def _unread_variables(environ: Mapping[str, str]) -> Iterator[str]:
    read = [variable for setting in settings_of(WorkerSettings) for variable in setting.env]
    refused = {
        variable
        for unsupported in WorkerSettings.unsupported_flags
        for variable in unsupported.flags.values()
    }
    for variable in sorted(environ):
        if variable in read or variable in refused or not environ[variable].strip():
            continue
        if variable in _UNREAD_VARIABLES:
            yield f"{variable} has no effect on this worker: {_UNREAD_VARIABLES[variable]}"
        elif variable.startswith("DYN_TRTLLM_"):
            yield f"{variable} is not a setting{suggestion(variable, read, cutoff=0.8)}"
        # TensorRT-LLM has many TRTLLM_ variables of its own, so only a near miss is reported.
        elif variable.startswith("TRTLLM_") and (near := suggestion(variable, read, cutoff=0.9)):
            yield f"{variable} is not a setting{near}"
