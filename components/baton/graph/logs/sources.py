"""The logs that make up a graph's: this state directory's, and those of its other nodes."""

import contextlib
import heapq
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from baton.errors import BatonError
from baton.graph.control.nodes import NodeStatus, call_node, is_supervised, read_known_nodes
from baton.graph.control.process_table import running_state_dir
from baton.graph.logs.entries import SUPERVISOR, Entry, log_paths
from baton.graph.logs.reader import Cursor, Page, read_page
from baton.runtime.state import StateDir

_CALL_SECONDS = 5


def logged_state_dir(given: Path | None) -> StateDir:
    """The one that the user named, or else that of the running graph, or of the last that ran."""
    chosen = StateDir.chosen(given)
    candidates = [chosen] if chosen else StateDir.defaults()
    if any(map(is_supervised, candidates)):
        return running_state_dir(given, is_supervised)
    if written := [each for each in candidates if _last_write(each)]:
        return max(written, key=_last_write)
    where = chosen.path if chosen else "any default state directory"
    raise BatonError(f"there is no log in {where}; `baton up` and `baton serve` write one")


def _last_write(state_dir: StateDir) -> float:
    for path in log_paths(state_dir):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return path.stat().st_mtime
    return 0


class GraphLog:
    def __init__(self, state_dir: StateDir, warn: Callable[[str], None]) -> None:
        self._state_dir = state_dir
        self._warn = warn
        self._cursors: dict[str | None, Cursor] = {}  # None is this directory
        self._failing: set[str] = set()

    def read_on(self) -> list[Entry]:
        """What every node has written since the last call, in the order of their clocks."""
        known = read_known_nodes(self._state_dir)
        # A launcher's own log has the lines of all its nodes.
        others = known.others if known and known.own else []
        with ThreadPoolExecutor() as pool:  # so that a silent node delays no other
            remote = pool.map(self._read_node, others)
            local = self._read(None, lambda start: read_page(self._state_dir, start))
            return list(heapq.merge(local, *remote, key=lambda entry: entry.time))

    def _read_node(self, node: NodeStatus) -> list[Entry]:
        def fetch(start: Cursor) -> Page:
            arguments = {"cursor": msgspec.to_builtins(start)}
            try:
                answer = call_node(self._state_dir, node, "logs", arguments, _CALL_SECONDS)
            except BatonError as error:
                if node.name not in self._failing:
                    self._warn(f"the lines of a node are missing: {error}")
                self._failing.add(node.name)
                return Page([], start)
            self._failing.discard(node.name)
            return msgspec.convert(answer, Page)

        return [
            msgspec.structs.replace(entry, process=f"{SUPERVISOR}@{node.name}")
            if entry.process == SUPERVISOR
            else entry
            for entry in self._read(node.name, fetch)
        ]

    def _read(self, source: str | None, fetch: Callable[[Cursor], Page]) -> list[Entry]:
        entries: list[Entry] = []
        while True:
            page = fetch(self._cursors.get(source, Cursor()))
            if page.has_gap:
                self._warn("some lines were rotated away before they could be read")
            entries += page.entries
            self._cursors[source] = page.end
            if not page.has_more:
                return entries
