"""Edits the lines that Dynamo writes into a process's log.

Dynamo logs a client's mistake as up to three errors, and a stop string as a cancellation. No level
hides those without hiding real faults. So a frontend has Dynamo write JSON, in which a client's
text cannot pass for a field or a line, and the reader of its output edits each line.
"""

import json
import logging
import re
from datetime import datetime
from typing import Any

from baton.contract.log_format import TIME_FORMAT, UUID, level_name, printable
from baton.runtime.request_lines import LONGEST_ID, as_pairs, is_probe, redacted, unserved_line

# What it says on every healthy request or stop.
_ROUTINE = (
    "route request completed",
    "route request cancelled",
    "request cancellation received",
    "closed unexpectedly; issuing cancellation",  # the client left
    "request: migration disabled",  # the gateway sends such a request again
    "Conflicting request tracker write",  # a migration has changed the worker
    "backend_instance_id provided but no token_data",
    "Anthropic Messages API (/v1/messages) is experimental",
    "x-dynamo-request-id header",  # it is deprecated or malformed, and the request is served
    "Selected model parser route",  # a worker names its parsers itself
    "Failed to publish response for stream",
    "Failed to publish complete final for stream",
    "Failed to unregister endpoint from discovery error=Could not find key",
    "monitor_instance_source: The Sender is dropped",
    "KeyValueStoreManager.watch receiver closed",
    "Failed to send file watch event error=channel closed",
    "Model discovery stream ended",
    "Instance removal watcher stream ended",
    "was cancelled before it was established",
    "runtime-config watch closed",
    "LocalScheduler worker config watch dropped",  # the last worker of a role has left
    "Brokered KV membership task ended",
)
_TEXT_LINE = re.compile(r"(?:\x1b\[2m)?\d{4}-\d\d-\d\dT")
_JSON_LINE = '{"time":"'  # Baton's own have a space after the colon

_ENDS = ("request completed", "http response sent")  # a request gets either one, or both
_CAUSES = re.compile(
    r"Remote prefill failed|Backend error detected|Semantic \w+ failure|Internal server error: "
)
_WORKERS_WORDS = re.compile(
    r'"message":"(.*?)","code"|message: "(.*?)", error_type|(?:InvalidRequest|server error): (.*)',
    re.DOTALL,
)
_ESCAPED_QUOTE = re.compile(r'\\+"')
_STATUSES = {
    "validation": 400,
    "not_found": 404,
    "not_implemented": 501,
    "unavailable": 503,
    "overload": 503,
}
_NO_REASON = "only the reply has the reason"
_HIDDEN_FIELDS = re.compile(
    r"time|level|message|file|line|target|method|version|dp_rank|otel\..*|(span|trace|parent)_.*"
)
_LONGEST_TEXT = 2000
_REMEMBERED_REQUESTS = 4096

_Record = dict[str, Any]


class DynamoLogEditor:
    """For one process's lines, in order. Lines that are not Dynamo's pass unchanged."""

    def __init__(self, as_json: bool, is_behind_gateway: bool) -> None:
        self._as_json = as_json
        self._is_behind_gateway = is_behind_gateway
        self._requests: dict[str, _Record] = {}  # what earlier lines said of a request's end

    def edit(self, line: str) -> str | None:
        """None for a line that is left out."""
        if (record := _parsed(line)) is None:
            return None if _TEXT_LINE.match(line) and _is_routine(line) else line
        if _is_routine(f"{record['message']} error={record.get('error')}"):
            return None
        is_of_request = "request_id" in record or _is_bad_end(record)
        if is_of_request and (record := self._of_request(record)) is None:
            return None
        return json.dumps(record) if self._as_json else _as_text(record)

    def _of_request(self, record: _Record) -> _Record | None:
        if found := UUID.match(str(record.get("request_id"))):  # a batch's prompts have suffixes
            record["request_id"] = found[0]
        if "x_request_id" in record:
            record["x_request_id"] = str(record["x_request_id"])[:LONGEST_ID]
        if "uri" in record:  # a query may hold a key
            record["uri"] = str(record["uri"]).partition("?")[0][:LONGEST_ID]
        message = record["message"]
        if _is_bad_end(record):
            return self._end(record)
        if message == "route request failed":
            self._known_of(record)["by"] = str(record.get("phase", "worker")).lower()
            if record.get("request.outcome") == "worker_disconnected":
                self._known_of(record)["is_cut_off"] = True
            if record.get("request.outcome") in ("rejected", "unavailable"):
                return None
        if _CAUSES.match(message):
            self._known_of(record).setdefault("reason", _cause(record))
            return None
        if "error" in record:
            record["error"] = redacted(str(record["error"]))
        # The request may yet be served. If it is not, the line of its end is the error.
        return record | {"level": "WARN"} if record["level"] == "ERROR" else record

    def _end(self, record: _Record) -> _Record | None:
        known, status = self._known_of(record), str(record.get("status"))
        if record.get("error_type") == "cancelled":
            return None
        # The same end again is that of another request, whose client has chosen the same id.
        if known.setdefault("end", record["message"]) != record["message"]:
            return None
        # A gateway knows the reason better, and may try again. It passes HTTP/2 on unread.
        is_told = self._is_behind_gateway and record.get("version") != "HTTP/2.0"
        line = unserved_line(
            int(status) if status.isdecimal() else _STATUSES.get(record.get("error_type", ""), 500),
            known.pop("reason", None) or record.get("error_detail") or _NO_REASON,
            is_cut_off=known.pop("is_cut_off", False) and not is_told,
            by=known.pop("by", "frontend"),
            path=record.get("uri"),
            request_id=record.get("request_id"),
            x_request_id=record.get("x_request_id"),
        )
        # The routes of health and of models log no path, and only the former answer 503.
        is_question = is_probe(record["uri"]) if "uri" in record else status == "503"
        if line.level < logging.ERROR and (is_told or is_question):
            return None
        level = level_name(logging.getLevelName(line.level))
        told = {"time": record["time"], "level": level, "message": line.message}
        return told | line.fields if self._as_json else told

    def _known_of(self, record: _Record) -> _Record:
        if "request_id" not in record:
            return {}
        known = self._requests.setdefault(str(record["request_id"]), {})
        if len(self._requests) > _REMEMBERED_REQUESTS:
            del self._requests[next(iter(self._requests))]
        return known


def _parsed(line: str) -> _Record | None:
    if not line.startswith(_JSON_LINE):
        return None
    try:
        record: _Record = json.loads(line)
        datetime.fromisoformat(record["time"])
    except (ValueError, RecursionError):
        return None
    return record if all(isinstance(record.get(key), str) for key in ("level", "message")) else None


def _is_bad_end(record: _Record) -> bool:
    return record["message"] in _ENDS and record["level"] == "ERROR"


def _is_routine(text: str) -> bool:
    return any(words in text for words in _ROUTINE)


def _cause(record: _Record) -> str:
    """A worker's own words, without those that the frontend puts around them."""
    parts = (record.get(key) for key in ("message", "error", "diagnostic"))
    text = _ESCAPED_QUOTE.sub('"', " ".join(str(part)[:_LONGEST_TEXT] for part in parts if part))
    found = _WORKERS_WORDS.search(text)
    return found[found.lastindex or 0] if found else text


def _as_text(record: _Record) -> str:
    """In the form of Baton's own lines."""
    time = datetime.fromisoformat(record["time"]).astimezone().strftime(TIME_FORMAT)
    fields = {name: value for name, value in record.items() if not _HIDDEN_FIELDS.fullmatch(name)}
    level = record["level"].replace("WARN", "WARNING")
    text = f"{time} {level} {record['message'][:_LONGEST_TEXT]} {as_pairs(fields)}"
    return printable(text.rstrip())
