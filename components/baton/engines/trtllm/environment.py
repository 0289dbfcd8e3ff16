"""The variables that TensorRT-LLM reads on import, and that its processes inherit."""

import hashlib
import os
import shutil
import socket
from collections.abc import Mapping
from typing import Any

_LOG_LEVELS = {
    "trace": "TRACE",
    "debug": "DEBUG",
    "info": "INFO",
    "warn": "WARNING",
    "warning": "WARNING",
    "error": "ERROR",
    "off": "ERROR",
}
_LAUNCHED = ("PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
# Open MPI 5 has room for 37 characters of host name and process id, and an id takes up to 7.
_LONGEST_HOST_NAME = 30


def environment_defaults(
    environ: Mapping[str, str], engine_args: Mapping[str, Any]
) -> dict[str, str]:
    """What to add to `environ`. A variable that the user has set is never replaced."""
    wanted = _spawn_variables(environ)
    if environ.get("DYN_LOG") and not environ.get("DYN_SKIP_TRTLLM_LOG_FORMATTING"):
        wanted["TLLM_LOG_LEVEL"] = _log_level(environ["DYN_LOG"])
    if (engine_args.get("telemetry_config") or {}).get("disabled") is not False:
        wanted["TRTLLM_NO_USAGE_STATS"] = "1"
    return {name: value for name, value in wanted.items() if not environ.get(name)}


def _spawn_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """What Open MPI 5 needs to spawn the engine's ranks, which all run on this machine."""
    is_version_5 = environ.get("PRTE_PREFIX") or shutil.which("prte", path=environ.get("PATH", ""))
    # The ranks that a launcher has started must agree with each other, and they spawn nothing.
    if not is_version_5 or any(name in environ for name in _LAUNCHED):
        return {}
    # UCX may pick a network device over which the ranks cannot reach their parent.
    wanted = {"OMPI_MCA_pml": "ob1"}
    if not environ.get("OMPI_MCA_btl_tcp_if_exclude"):  # Open MPI refuses the two together
        wanted["OMPI_MCA_btl_tcp_if_include"] = "lo"
    if os.geteuid() == 0:
        wanted |= {"PRTE_ALLOW_RUN_AS_ROOT": "1", "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    if len(host := socket.gethostname()) > _LONGEST_HOST_NAME:
        wanted["PMIX_HOSTNAME"] = f"host-{hashlib.sha256(host.encode()).hexdigest()[:16]}"
    return wanted


def _log_level(dyn_log: str) -> str:
    """DYN_LOG lists `level` and `module=level` directives. The last bare level counts."""
    directives = (part.strip().lower() for part in reversed(dyn_log.split(",")))
    return next((_LOG_LEVELS[part] for part in directives if part in _LOG_LEVELS), "INFO")
