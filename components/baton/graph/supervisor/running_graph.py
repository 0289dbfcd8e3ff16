"""Runs `baton up` as a child for the length of a block."""

import asyncio
import contextlib
import os
import re
import tempfile
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from baton.errors import BatonError
from baton.runtime.addresses import free_port, http_url, reachable
from baton.runtime.lifecycle import first_of
from baton.runtime.process import Log, Process, running_module
from baton.runtime.state import StateDir

_READY = re.compile(r'Baton is ready at http://\[?([^\s"\]]+)\]?:(\d+)')  # plain, or inside JSON


@dataclass(frozen=True)
class RunningGraph:
    url: str  # the frontend's, without a path
    state_dir: StateDir
    process: Process


@contextlib.asynccontextmanager
async def running_graph(
    graph: str,
    *,
    model: str | None = None,
    port: int | None = None,
    state_dir: Path | None = None,
    env: Mapping[str, str] | None = None,
    log: Log = lambda _: None,
) -> AsyncIterator[RunningGraph]:
    """By default on a free port, with a state directory that goes when the graph does."""
    ready: asyncio.Future[str] = asyncio.Future()

    def read(line: str) -> None:
        if not ready.done() and (found := _READY.search(line)):
            ready.set_result(http_url(reachable(found[1]), int(found[2])))
        log(line)

    with tempfile.TemporaryDirectory(prefix="baton-", ignore_cleanup_errors=True) as scratch:
        state = StateDir((state_dir or Path(scratch)).expanduser().resolve())
        argv = ["up", f"--port={port or free_port()}", f"--state-dir={state.path}"]
        argv += [f"--model={model}"] if model else []
        environ = {**os.environ, **(env or {})}
        async with running_module("baton", [*argv, "--", graph], environ, read) as process:
            await first_of(asyncio.shield(ready), process.wait())
            if not ready.done():
                raise BatonError(f"baton up {await process.cause()}")
            yield RunningGraph(ready.result(), state, process)
