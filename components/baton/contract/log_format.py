"""The form of a log line, which a worker and its engine's process have in common."""

import json
import logging
import re
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

# The id that the frontend gave, without the suffix that tells one attempt from the next.
_REQUEST_ID = re.compile(r"[Rr]equest ([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")


def start_logging(level: int, as_json: bool) -> None:
    """`level` is for Baton's own lines. Libraries keep to warnings."""
    handler = logging.StreamHandler()
    text = _TextFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter() if as_json else text)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("baton").setLevel(level)
    logging.captureWarnings(as_json)


def logs_json() -> bool:
    return any(isinstance(handler.formatter, _JsonFormatter) for handler in logging.root.handlers)


def json_line(level: str, message: str, **fields: object) -> str:
    """With the keys, the time format and the level names of Dynamo's JSON lines."""
    time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    if found := _REQUEST_ID.search(message):
        fields["request_id"] = found[1]
    return json.dumps({"time": time, "level": level, "message": message} | fields)


class _TextFormatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        return "".join(traceback.format_exception(*ei, limit=sys.getrecursionlimit())).rstrip()


class _JsonFormatter(_TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"target": record.name} | getattr(record, "fields", {})
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json_line(record.levelname.replace("WARNING", "WARN"), record.getMessage(), **fields)
