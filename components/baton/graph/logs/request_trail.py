"""Picks the lines of one request. Pure.

A request has the id that its client sent or got, and one of the frontend's for each try. The
workers know only the latter, so a line that has both leads from one to the other.
"""

import contextlib
import json
import re
from collections.abc import Sequence

from baton.contract.log_format import REQUEST_ID
from baton.graph.logs.entries import Entry
from baton.runtime.request_lines import LONGEST_ID

_KEYS = ("request_id", "x_request_id", "response_id")
_QUOTED = r'"(?:[^"\\]|\\.)*"'
# Any other quoted text is matched too, so that what a client wrote in it is passed over.
_ID = re.compile(rf'\b(?:{"|".join(_KEYS)})=({_QUOTED}|[^\s"]+)|{REQUEST_ID.pattern}|{_QUOTED}')
_RESPONSE_PREFIX = re.compile(r"^(?:chat)?cmpl-")
_REMEMBERED_LINES = 20_000


class RequestTrail:
    def __init__(self, request_id: str) -> None:
        self._ids = {request_id[:LONGEST_ID], _RESPONSE_PREFIX.sub("", request_id)}
        self._passed_over: list[Entry] = []  # a later line may show that they belong
        self._continued: set[str] = set()  # the processes whose last line was picked

    def select(self, entries: Sequence[Entry]) -> list[Entry]:
        """Call it with each further part of the log."""
        known = len(self._ids)
        self._learn_ids(entries)
        if len(self._ids) > known:
            entries, self._passed_over = [*self._passed_over, *entries], []
            self._continued.clear()
            self._learn_ids(entries)
        selected, continued = [], self._continued
        for entry in entries:
            is_traceback = entry.text.startswith(" ") and entry.process in continued
            if is_traceback or self._ids_if_ours(entry):
                selected.append(entry)
                continued.add(entry.process)
            else:
                self._passed_over.append(entry)
                continued.discard(entry.process)
        del self._passed_over[:-_REMEMBERED_LINES]
        return selected

    def _learn_ids(self, entries: Sequence[Entry]) -> None:
        known = 0
        while len(self._ids) > known:
            known = len(self._ids)
            for entry in entries:
                self._ids |= self._ids_if_ours(entry)

    def _ids_if_ours(self, entry: Entry) -> set[str]:
        # Most lines need no parsing. Only one with an escape can hold an id in another spelling.
        if "\\" not in entry.text and not any(each in entry.text for each in self._ids):
            return set()
        ids = _ids_in(entry.text)
        return set() if ids.isdisjoint(self._ids) else ids


def _ids_in(text: str) -> set[str]:
    with contextlib.suppress(ValueError, RecursionError):
        if text.startswith("{"):
            record = json.loads(text)
            return _tidied([str(record[key]) for key in _KEYS if record.get(key)])
    return _tidied([_unquoted(field or uuid) for field, uuid in _ID.findall(text)])


def _unquoted(value: str) -> str:
    with contextlib.suppress(ValueError):
        if value.startswith('"'):
            return str(json.loads(value))
    return value


def _tidied(ids: list[str]) -> set[str]:
    return {_RESPONSE_PREFIX.sub("", each) for each in ids} - {""}
