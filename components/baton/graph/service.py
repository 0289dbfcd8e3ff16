"""A named place in a running graph, which one process after another may fill."""

import asyncio
import contextlib
import functools
import math
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path

from baton.errors import BatonError
from baton.graph.console import Console
from baton.graph.heartbeat import until_silent
from baton.graph.plan import Launch
from baton.graph.process import Process
from baton.graph.restarts import MAX_RESTARTS, Backoff
from baton.runtime.lifecycle import first_of, in_thread
from baton.runtime.members import (
    RECORD_VARIABLE,
    Member,
    State,
    forget_dead,
    new_record,
    read_record,
    record_path,
)
from baton.runtime.state import StateDir

_POLL_SECONDS = 0.05
_ROLE_FLAG = "--disaggregation-mode="
_EXIT_SECONDS = 5  # beyond a process's own drain time


class Service:
    _program: tuple[str, ...] = ()

    def __init__(
        self,
        launch: Launch,
        environ: Mapping[str, str],
        state_dir: StateDir,
        console: Console,
        on_change: Callable[[], None],
        before_start: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.launch = launch
        self.state: State = "starting"
        self.may_restart = False  # until then, a death is a failed start
        self._environ = environ
        self._state_dir = state_dir
        self._console = console
        self._on_change = on_change
        self._before_start = before_start
        self._process: Process | None = None
        self._record: Path | None = None
        self._role = launch.role
        self._ready_at = math.inf
        self._stopping = asyncio.Event()
        self._running = asyncio.create_task(self._run())

    @property
    def role(self) -> str:
        """A worker can change it as it runs, and keeps the new one through a restart."""
        self._own_report()
        return self._role

    @property
    def member(self) -> Member:
        launch, report = self.launch, self._own_report()
        # They differ under an MPI launcher.
        pid = report.pid if report else self._process.pid if self._process else None
        return Member(
            launch.name, self._role, pid, self.state, group=launch.group, node=launch.node
        )

    async def until_ready(self) -> None:
        while self.state != "ready":
            if self._running.done():
                raise BatonError(self._running.result())
            await asyncio.sleep(_POLL_SECONDS)

    async def ended(self) -> str:
        """Wait until no process will fill this place again, and return why."""
        return await asyncio.shield(self._running)

    async def stop(self) -> None:
        self._stopping.set()
        self._signal(signal.SIGTERM)
        await asyncio.wait([self._running], timeout=self.launch.drain_seconds + _EXIT_SECONDS)
        if not self._running.done():
            self._console.log(f"{self.launch.name} did not stop in time, so it is killed")
            await self.kill()

    async def kill(self) -> None:
        self._stopping.set()
        self._signal(signal.SIGKILL)
        await asyncio.wait([self._running])

    def abort(self) -> None:
        """Kill the process, which then counts as failed."""
        self._signal(signal.SIGKILL)

    def _signal(self, number: signal.Signals) -> None:
        if self._process is None:
            return
        if (pid := self.member.pid) and pid != self._process.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
            if number == signal.SIGTERM:  # an MPI launcher would leave the worker no time to drain
                return
        if number == signal.SIGTERM:
            self._process.terminate()
        else:
            self._process.kill()

    async def _run(self) -> str:
        backoff = Backoff()
        while True:
            if self._before_start:
                await first_of(self._stopping.wait(), self._before_start())
            if self._stopping.is_set():
                return self._end("stopped", f"{self.launch.name} was stopped")
            try:
                status, cause = await self._run_once()
            except BatonError as error:
                status, cause = 1, f"{self.launch.name}: {error}"
            if self._stopping.is_set() or not self.may_restart:
                has_failed = status and not self._stopping.is_set()
                return self._end("failed" if has_failed else "stopped", cause)
            if self.launch.restart == "never" or (status == 0 and self.launch.restart != "always"):
                self._console.log(cause)
                return self._end("failed" if status else "stopped", cause)
            delay = backoff.after_failure(time.monotonic() - self._ready_at)
            if delay is None:
                self._console.log(f"Giving up after {MAX_RESTARTS} restarts: {cause}")
                return self._end("failed", cause)
            self._console.log(f"Restarting in {delay:g} s: {cause}")
            self._set("restarting")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay)
                return self._end("stopped", cause)

    async def _run_once(self) -> tuple[int, str]:
        log = functools.partial(self._console.log, name=self.launch.name)
        self._ready_at = math.inf
        name = new_record()
        self._record = record = record_path(self._state_dir, name)
        environ = {**self._environ, RECORD_VARIABLE: name}
        self._process = process = await Process.start(
            self._current_launch(), environ, log, self._program
        )
        if self._stopping.is_set():  # asked to stop while there was no process to tell
            process.kill()
        self._set("starting")
        watching = asyncio.create_task(self._watch(record))
        status = await process.wait()
        watching.cancel()
        self._own_report()
        self._process = self._record = None
        await in_thread(forget_dead, self._state_dir, self._environ)
        return status, f"{self.launch.name} {await process.cause()}"

    def _current_launch(self) -> Launch:
        flag = _ROLE_FLAG + self._role
        argv = tuple(flag if each.startswith(_ROLE_FLAG) else each for each in self.launch.argv)
        return replace(self.launch, argv=argv)

    def _own_report(self) -> Member | None:
        if report := read_record(self._record) if self._record else None:
            self._role = report.role
        return report

    async def _is_ready(self) -> bool:
        report = self._own_report()
        return report is not None and report.state == "ready"

    async def _watch(self, record: Path) -> None:
        while not await self._is_ready():
            await asyncio.sleep(_POLL_SECONDS)
        self._ready_at = time.monotonic()
        self._set("ready")
        if seconds := self.launch.heartbeat_seconds:
            await until_silent(record, seconds)
            # Only its death closes its connections, which is what moves its requests on.
            self._console.log(
                f"{self.launch.name} has been frozen for {seconds:g} s, so it is killed"
            )
            self.abort()

    def _end(self, state: State, cause: str) -> str:
        self._set(state)
        return cause

    def _set(self, state: State) -> None:
        self.state = state
        self._on_change()
