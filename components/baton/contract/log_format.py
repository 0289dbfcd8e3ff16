"""The form of a log line, which a worker and its engine's process have in common."""

import json
import logging
import re
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

TIME_FORMAT = "%H:%M:%S"
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# The id that the frontend gave, without the suffix that tells one attempt from the next.
REQUEST_ID = re.compile(rf"[Rr]equest ({UUID.pattern})")


def start_logging(level: int, as_json: bool) -> None:
    """`level` is for Baton's own lines. Libraries keep to warnings."""
    handler = logging.StreamHandler()
    text = _TextFormatter("%(asctime)s %(levelname)s %(message)s", TIME_FORMAT)
    handler.setFormatter(_JsonFormatter() if as_json else text)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("baton").setLevel(level)
    logging.captureWarnings(as_json)


def logs_json() -> bool:
    return any(isinstance(handler.formatter, _JsonFormatter) for handler in logging.root.handlers)


def json_line(level: str, message: str, **fields: object) -> str:
    """With the keys, the time format and the level names of Dynamo's JSON lines."""
    time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    if found := REQUEST_ID.search(message):
        fields.setdefault("request_id", found[1])
    return json.dumps({"time": time, "level": level, "message": message} | fields)


def level_name(python_name: str) -> str:
    """As Dynamo's JSON lines have it."""
    return python_name.replace("WARNING", "WARN")


def printable(text: str) -> str:
    """With JSON's escape in place of whatever could end a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\t" else json.dumps(c)[1:-1] for c in text)


def _traceback(exc_info: Any) -> list[str]:
    return traceback.format_exception(*exc_info, limit=sys.getrecursionlimit())


class _TextFormatter(logging.Formatter):
    """A message is one line and a traceback is indented, so no text in either can forge a line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def formatException(self, ei: Any) -> str:
        lines = []
        for part in _traceback(ei):  # a frame is indented, and an exception's own text is not
            lines += part.rstrip().split("\n") if part.startswith(" ") else [part.strip()]
        return "\n".join(f"  {printable(line)}" for line in lines)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"target": record.name} | getattr(record, "fields", {})
        if record.exc_info:
            fields["exception"] = "".join(_traceback(record.exc_info)).rstrip()
        return json_line(level_name(record.levelname), record.getMessage(), **fields)
