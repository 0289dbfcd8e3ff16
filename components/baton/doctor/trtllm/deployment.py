"""One of the doctor's graphs while it runs: its answers, its metrics and its processes."""

import asyncio
import contextlib
import json
import os
import secrets
import tempfile
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from baton.bench.serving.stream import error_message
from baton.doctor.trtllm.graphs import SERVED_NAME, Deadlines, graph_of, isolation
from baton.doctor.trtllm.processes import MARK_VARIABLE, kill_marked
from baton.doctor.trtllm.waiting import CheckFailed, within
from baton.graph.control.process_table import local_processes
from baton.graph.spec.variables import escape
from baton.graph.supervisor.running_graph import RunningGraph, running_graph
from baton.runtime.members import Member
from baton.top.scrape import Labels, Scrape

_LOG_LINES = 300


@dataclass
class GraphRecord:
    """What the report keeps of a graph."""

    graph: dict[str, Any] = field(default_factory=dict)
    workers: dict[str, Any] = field(default_factory=dict)  # each one's resolved settings
    log: deque[str] = field(default_factory=lambda: deque(maxlen=_LOG_LINES))


@dataclass(frozen=True)
class Deployment:
    """A worker goes by its role, since each role has one."""

    graph: RunningGraph
    session: aiohttp.ClientSession
    deadlines: Deadlines
    record: GraphRecord

    @contextlib.asynccontextmanager
    async def request(
        self, prompt: str, tokens: int, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A completion of exactly `tokens` tokens, greedy by default."""
        body = {"model": SERVED_NAME, "prompt": prompt, "max_tokens": tokens}
        body |= {"temperature": 0, "ignore_eos": True} | options
        try:
            async with (
                within(self.deadlines.answer, "a request was not answered"),
                self.session.post(f"{self.graph.url}/v1/completions", json=body) as response,
            ):
                if response.status != 200:
                    cause = self.logged("failed: ", "the engine died")
                    cause = cause or error_message(await response.read())
                    raise CheckFailed(f"a request failed with HTTP {response.status}: {cause}")
                yield response
        except aiohttp.ClientError as error:
            raise CheckFailed(f"a request failed: {error}") from None

    async def complete(self, prompt: str, tokens: int, **options: Any) -> str:
        async with self.request(prompt, tokens, **options) as response:
            answer = await response.json()
        if (count := answer["usage"]["completion_tokens"]) != tokens:
            raise CheckFailed(f"an answer has {count} tokens in place of {tokens}")
        return str(answer["choices"][0]["text"])

    async def metrics(self, role: str) -> Scrape:
        if (url := self.member(role).metrics_url) is None:
            raise self._ended(role)
        try:
            async with (
                within(self.deadlines.report, f"the {role} worker gave no metrics"),
                self.session.get(url, raise_for_status=True) as response,
            ):
                text = await response.text()
        except aiohttp.ClientError as error:
            raise CheckFailed(f"the {role} worker gave no metrics: {error}") from None
        # `Scrape.parse` would leave out the series of Dynamo and of the engine.
        series: defaultdict[str, dict[Labels, float]] = defaultdict(dict)
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                series[sample.name][frozenset(sample.labels.items())] = sample.value
        return Scrape(series=dict(series))

    def member(self, role: str) -> Member:
        for member in local_processes(self.graph.state_dir):
            if member.group == role:
                return member
        raise CheckFailed(f"the graph has ended: {self.logged('error: ') or 'see its log'}")

    def processes(self, role: str) -> list[psutil.Process]:
        """The worker, and then its engine's processes."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if pid := self.member(role).pid:
                worker = psutil.Process(pid)
                return [worker, *worker.children(recursive=True)]
        raise self._ended(role)

    def logged(self, *phrases: str) -> str | None:
        """The latest line of the log that has one of these phrases, from that phrase on."""
        for line in reversed(self.record.log):
            for phrase in phrases:
                if phrase in line:
                    return line[line.index(phrase) :]
        return None

    def _ended(self, role: str) -> CheckFailed:
        cause = self.logged(f"{role}-0 exited", f"{role}-0 was killed")
        return CheckFailed(cause or f"the {role} worker has ended")


@contextlib.asynccontextmanager
async def deployed(
    model: str, groups: Mapping[str, Mapping[str, Any]], deadlines: Deadlines, record: GraphRecord
) -> AsyncIterator[Deployment]:
    """Raises `BatonError` if the graph does not start. No process of it outlives the block."""
    mark = secrets.token_hex(8)
    env = isolation(os.environ) | {MARK_VARIABLE: mark}
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="baton-doctor-")))
        dumps = {role: folder / f"{role}.json" for role in groups}
        stack.callback(_read_dumps, dumps, record)
        stack.callback(kill_marked, mark)
        groups = {
            role: {**flags, "dump-config-to": escape(str(dumps[role]))}
            for role, flags in groups.items()
        }
        record.graph = graph_of(groups, deadlines)
        path = folder / "graph.yaml"
        path.write_text(json.dumps(record.graph, ensure_ascii=False))
        starting = running_graph(str(path), model=model, env=env, log=record.log.append)
        async with within(deadlines.start, "the workers were not ready"):
            graph = await stack.enter_async_context(starting)
        timeout = aiohttp.ClientTimeout()  # none, as each request has a deadline
        session = await stack.enter_async_context(aiohttp.ClientSession(timeout=timeout))
        try:
            yield Deployment(graph, session, deadlines, record)
        except asyncio.CancelledError:
            kill_marked(mark)  # whoever pressed Ctrl-C does not want to wait for a drain
            raise


def _read_dumps(dumps: Mapping[str, Path], record: GraphRecord) -> None:
    for role, path in dumps.items():
        with contextlib.suppress(FileNotFoundError, ValueError):  # it did not get that far
            record.workers[role] = json.loads(path.read_text())
