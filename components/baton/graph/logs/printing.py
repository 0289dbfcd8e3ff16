"""`baton logs`: picks a graph's lines, and prints them as they come."""

import os
import re
import sys
import time
from collections.abc import Sequence

from baton.contract.log_format import printable
from baton.errors import BatonError
from baton.graph.logs.entries import Entry
from baton.graph.logs.names import ProcessNames
from baton.graph.logs.request_trail import RequestTrail
from baton.graph.logs.sources import GraphLog
from baton.runtime.logs import as_json_line
from baton.runtime.state import StateDir

_POLL_SECONDS = 0.2
_OWN_TIME = re.compile(r"^\d\d:\d\d:\d\d ")


def print_log(
    state_dir: StateDir, name: str | None, request: str | None, last: int | None, follow: bool
) -> None:
    log, names = GraphLog(state_dir, _warn), ProcessNames(state_dir)
    trail = RequestTrail(request) if request else None

    def select(entries: list[Entry]) -> list[Entry]:
        entries = trail.select(entries) if trail else entries
        if name is None or not entries:
            return entries
        chosen = names.select(name, {entry.process for entry in entries})
        return [entry for entry in entries if entry.process in chosen]

    entries = log.read_on()
    logged = {entry.process for entry in entries}
    if name is not None:
        names.check(name, logged)
    entries = select(entries)
    if request and not entries and not follow:
        raise BatonError(
            f"no line{f' of {name}' if name else ''} has the request {request!r}; "
            "a served request is logged only under --log-requests"
        )
    width = max(map(len, logged), default=0)
    try:
        _print(entries if last is None else entries[max(len(entries) - last, 0) :], width)
        while follow:
            time.sleep(_POLL_SECONDS)
            _print(select(log.read_on()), width)
    except BrokenPipeError:  # as when `head` has had enough. The exit must not flush again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print(entries: Sequence[Entry], width: int) -> None:
    for entry in entries:
        print(_format(entry, width))
    sys.stdout.flush()


def _format(entry: Entry, width: int) -> str:
    if entry.is_json:
        return as_json_line(entry.text, entry.process)
    when = entry.time.astimezone().strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]
    return printable(f"{when} {entry.process:<{width}} | {_OWN_TIME.sub('', entry.text)}")


def _warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)
