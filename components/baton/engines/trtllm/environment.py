"""The variables that TensorRT-LLM reads on import, and that its processes inherit."""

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


def environment_defaults(
    environ: Mapping[str, str], engine_args: Mapping[str, Any]
) -> dict[str, str]:
    """What to add to `environ`. A variable that the user has set is never replaced."""
    wanted = {}
    if environ.get("DYN_LOG") and not environ.get("DYN_SKIP_TRTLLM_LOG_FORMATTING"):
        wanted["TLLM_LOG_LEVEL"] = _log_level(environ["DYN_LOG"])
    if (engine_args.get("telemetry_config") or {}).get("disabled") is not False:
        wanted["TRTLLM_NO_USAGE_STATS"] = "1"
    return {name: value for name, value in wanted.items() if not environ.get(name)}


def _log_level(dyn_log: str) -> str:
    """DYN_LOG lists `level` and `module=level` directives. The last bare level counts."""
    directives = (part.strip().lower() for part in reversed(dyn_log.split(",")))
    return next((_LOG_LEVELS[part] for part in directives if part in _LOG_LEVELS), "INFO")
