"""Logging for a worker or a frontend. `DYN_LOG` sets the level of Baton's lines and Dynamo's."""

import logging
import os

# Dynamo's warnings matter, except for those that it gives on every healthy start, request or stop.
QUIET_DYNAMO = ",".join(
    [
        "warn",
        "mm_routing=error",
        "dynamo_kv_router::sequences::multi_worker=error",
    ]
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


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("baton").setLevel(log_level(os.environ.get("DYN_LOG", "")))
