"""Keeps a file of a graph's metrics addresses, for Prometheus's file-based discovery."""

import asyncio
import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from baton.errors import BatonError
from baton.graph.control.process_table import processes
from baton.runtime.members import Member, models_of
from baton.runtime.state import StateDir

_POLL_SECONDS = 0.5


class PrometheusTargets:
    def __init__(self, graph: str, state_dir: StateDir, path: Path | None) -> None:
        self._graph = graph
        self._state_dir = state_dir
        self._path = path or state_dir.path / "prometheus-targets.json"
        self._addresses: dict[str, SplitResult] = {}
        self._written = ""
        try:
            self.update([])
        except OSError as error:
            raise BatonError(
                f"cannot write Prometheus's targets to {self._path}: {error.strerror}"
            ) from None

    async def keep_current(self) -> None:
        """Until cancelled, which empties the list."""
        try:
            while True:
                self.refresh()
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            with contextlib.suppress(OSError):
                self.update([])

    def refresh(self) -> None:
        with contextlib.suppress(OSError, BatonError):  # serving matters more, and it is retried
            self.update(processes(self._state_dir, refresh=False))

    def update(self, members: Iterable[Member]) -> None:
        """A process that has failed keeps its last address, so that Prometheus sees it down."""
        expected = [member for member in members if member.state != "stopped"]
        previous, self._addresses, groups = self._addresses, {}, []
        names_models = len(models_of(expected)) > 1
        for member in expected:
            url = urlsplit(member.metrics_url) if member.metrics_url else previous.get(member.name)
            if url:
                self._addresses[member.name] = url
                labels = self._labels(member, names_models)
                groups.append({"targets": [url.netloc], "labels": labels})
        if (text := json.dumps(groups, indent=2)) != self._written:
            draft = self._path.with_name(f".{self._path.name}.draft")
            draft.write_text(text)
            draft.replace(self._path)
            self._written = text

    def _labels(self, member: Member, names_model: bool) -> dict[str, str]:
        labels = {"graph": self._graph, "worker": member.name, "role": member.role}
        # With one model it would only make Prometheus rename the label that the series have.
        if member.model and names_model:
            labels["model"] = member.model
        if member.node:
            labels["node"] = member.node
        if (path := self._addresses[member.name].path) != "/metrics":
            labels["__metrics_path__"] = path
        return labels
