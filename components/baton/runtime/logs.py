"""Logging for a worker or a frontend. `DYN_LOG` sets the level of Baton's lines and Dynamo's."""

import contextlib
import io
import json
import logging
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import TextIO

from baton.contract.log_format import json_line, level_name, logs_json, start_logging

# Dynamo's warnings matter, except for those that it gives on every healthy start.
QUIET_DYNAMO = (
    "warn,mm_routing=error,dynamo_kv_router::sequences::multi_worker=error,"
    "tower_http::trace::on_failure=off"  # a probe that comes while the model loads
)
FRONTEND_REQUESTS = "dynamo_llm::http::service::metrics=info"  # each one's arrival and end

_DYNAMO_ERROR = "dynamo."  # how the name of each of its exceptions begins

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


def is_verbose(environ: Mapping[str, str]) -> bool:
    """Whether the user has chosen what Dynamo logs, and so gets its lines unedited."""
    chosen = environ.get("DYN_LOG", "").strip()
    return bool(chosen) and not chosen.startswith(QUIET_DYNAMO)


def configure_logging(as_json: bool) -> None:
    start_logging(log_level(os.environ.get("DYN_LOG", "")), as_json)


def as_json_line(line: str, process: str) -> str:
    """A process's line as a JSON object that names it, whether or not it was one before."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return json.dumps(record | {"process": process})
    level, _, message = line.partition(" ")
    if level in ("WARNING", "ERROR"):  # as a supervisor writes them
        return json_line(level_name(level), message, process=process)
    return json_line("ERROR" if line.startswith("error: ") else "INFO", line, process=process)


@contextlib.contextmanager
def tracebacks_only_in_the_log() -> Iterator[None]:
    """Dynamo prints the traceback of whatever a handler raises, even to refuse a request."""
    sys.tracebacklimit = 0
    try:
        with contextlib.redirect_stderr(_PrintedText(sys.stderr, logs_json())):
            yield
    finally:
        del sys.tracebacklimit


class _Unwritten(threading.local):
    text = ""


class _PrintedText(io.StringIO):
    """Takes what is printed past the logging module, and leaves out Dynamo's own exceptions.

    A handler raises those to answer the frontend, and has logged any that is a fault.
    """

    def __init__(self, target: TextIO, as_json: bool) -> None:
        super().__init__()
        self._target = target
        self._as_json = as_json
        self._rest = _Unwritten()

    def write(self, text: str) -> int:
        rest = self._rest.text + text
        if rest.startswith(_DYNAMO_ERROR) or _DYNAMO_ERROR.startswith(rest):
            # The message comes in one piece, so a newline within it does not end it.
            rest = "" if rest.endswith("\n") else rest
        elif self._as_json:
            *lines, rest = rest.split("\n")
            for line in filter(None, lines):
                self._target.write(json_line("WARN", line, target="stderr") + "\n")
        else:
            self._target.write(rest)
            rest = ""
        self._rest.text = rest
        return len(text)

    def flush(self) -> None:
        self._target.flush()

    def fileno(self) -> int:
        return self._target.fileno()
