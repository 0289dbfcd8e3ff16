"""Logging for a worker or a frontend. `DYN_LOG` sets the level of Baton's lines and Dynamo's."""

import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

# Dynamo's warnings matter, except for those that it gives on every healthy start.
QUIET_DYNAMO = "warn,mm_routing=error,dynamo_kv_router::sequences::multi_worker=error"

# What it says on every healthy request or stop, and no level hides without hiding real faults.
_ROUTINE = (
    "request_span: route request completed",
    "request_span: request cancellation received",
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


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("baton").setLevel(log_level(os.environ.get("DYN_LOG", "")))


@contextlib.contextmanager
def tracebacks_only_in_the_log() -> Iterator[None]:
    """Dynamo prints the traceback of whatever a handler raises, even to refuse a request."""
    sys.tracebacklimit = 0
    try:
        yield
    finally:
        del sys.tracebacklimit


class _Formatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        return "".join(traceback.format_exception(*ei, limit=sys.getrecursionlimit())).rstrip()
