"""Logging for a worker or a frontend. `DYN_LOG` sets the level of Baton's lines and Dynamo's."""

import contextlib
import io
import json
import logging
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from baton.contract.log_format import json_line, logs_json, start_logging

# Dynamo's warnings matter, except for those that it gives on every healthy start.
QUIET_DYNAMO = (
    "warn,mm_routing=error,dynamo_kv_router::sequences::multi_worker=error,"
    "tower_http::trace::on_failure=off"  # a probe that comes while the model loads
)
FRONTEND_REQUESTS = "dynamo_llm::http::service::metrics=info"  # each one's arrival and end

# What it says on every healthy request or stop, and no level hides without hiding real faults.
_ROUTINE = (
    "route request completed",
    "request cancellation received",
    "Failed to publish response for stream",
    "Failed to unregister endpoint from discovery error=Could not find key",
    "monitor_instance_source: The Sender is dropped",
    "KeyValueStoreManager.watch receiver closed",
    "Failed to send file watch event error=channel closed",
    "Model discovery stream ended",
    "Instance removal watcher stream ended",
    "was cancelled before it was established",
    "runtime-config watch closed",
    "Brokered KV membership task ended",
)

_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
    "off": logging.CRITICAL,
}


def log_level(dyn_log: str) -> int:
    """`DYN_LOG` is a list of `target=level`, in which a bare level is the default."""
    words = (word.strip().lower() for word in dyn_log.split(","))
    return next((_LEVELS[word] for word in words if word in _LEVELS), logging.INFO)


def is_routine(line: str) -> bool:
    return any(text in line for text in _ROUTINE)


def configure_logging(as_json: bool) -> None:
    start_logging(log_level(os.environ.get("DYN_LOG", "")), as_json)


def as_json_line(line: str, process: str) -> str:
    """A process's line as a JSON object that names it, whether or not it was one before."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return json.dumps(record | {"process": process})
    return json_line("ERROR" if line.startswith("error: ") else "INFO", line, process=process)


@contextlib.contextmanager
def tracebacks_only_in_the_log() -> Iterator[None]:
    """Dynamo prints the traceback of whatever a handler raises, even to refuse a request."""
    sys.tracebacklimit = 0
    try:
        with contextlib.redirect_stderr(_JsonLines(sys.stderr) if logs_json() else sys.stderr):
            yield
    finally:
        del sys.tracebacklimit


class _JsonLines(io.StringIO):
    """Takes what is printed past the logging module."""

    def __init__(self, target: TextIO) -> None:
        super().__init__()
        self._target = target
        self._rest = ""

    def write(self, text: str) -> int:
        *lines, self._rest = (self._rest + text).split("\n")
        for line in filter(None, lines):
            self._target.write(json_line("WARN", line, target="stderr") + "\n")
        return len(text)
