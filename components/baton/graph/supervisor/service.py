"""One named process of a running graph: starts it, watches it, and restarts it if it fails."""

import asyncio
import contextlib
import functools
import math
import os
import signal
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path

from baton.errors import BatonError
from baton.graph.plan.launch import Launch
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.resources import resource_shortage
from baton.runtime.addresses import accepts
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
from baton.runtime.process import Process
from baton.runtime.state import StateDir

_POLL_SECONDS = 0.05
_ROLE_FLAG = "--disaggregation-mode="
_EXIT_SECONDS = 5  # beyond a process's own drain time
_SHORTAGE_POLL_SECONDS = 0.25
_KILL_SECONDS = 30  # a process that is stuck in a driver outlives SIGKILL
MAX_RESTARTS = 5
STABLE_SECONDS = 10
# Limits count ticks and not time, so a pause of the whole machine kills no process.
_TICK_SECONDS = 0.25


class Service:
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
        self.may_restart = False  # while false, an exit is a failed start
        self.lacks_resources = False
        self._environ = environ
        self._state_dir = state_dir
        self._console = console
        self._on_change = on_change
        self._before_start = before_start
        self._process: Process | None = None
        self._record: Path | None = None
        self._record_content: Member | None = None
        self._is_overdue = False
        self._is_asked_to_restart = False
        self._fallback: Launch | None = None  # runs again if the launch that replaced it fails
        self._fallback_cause = ""
        self._role = launch.role
        self._ready_at = math.inf
        self._stopping = asyncio.Event()
        self._running = asyncio.create_task(self._run())

    @property
    def role(self) -> str:
        """A worker can change its role as it runs, and keeps the new one through a restart."""
        self._read_record()
        return self._role

    @property
    def member(self) -> Member:
        launch, report = self.launch, self._read_record()
        pid = self._process.pid if self._process else None
        if report:  # under an MPI launcher, the worker is not the process that was started
            pid = report.pid
        return Member(
            launch.name,
            self._role,
            pid,
            self.state,
            group=launch.group,
            node=launch.node,
            model=launch.model,
        )

    async def until_ready(self) -> None:
        while self.state != "ready":
            if self._running.done():
                raise BatonError(self._running.result())
            await asyncio.sleep(_POLL_SECONDS)

    async def ended(self) -> str:
        """Wait until the process has ended and will not be restarted, and return why."""
        return await asyncio.shield(self._running)

    async def stop(self, drain_seconds: float = 0) -> None:
        """`drain_seconds` is for a process that has been told to drain for longer than usual."""
        self._stopping.set()
        self._signal(signal.SIGTERM)
        seconds = max(drain_seconds, self.launch.drain_seconds) + _EXIT_SECONDS
        await asyncio.wait([self._running], timeout=seconds)
        if not self._running.done():
            self._console.warn(f"{self.launch.name} did not stop in time, so it is killed")
            await self.kill()

    async def restart(self, kill_after: float = math.inf) -> None:
        """Drain the process and start another. One that is starting already is only waited for."""
        if self.state in ("ready", "unlisted") and (process := self._process):
            self._is_asked_to_restart = True
            self._signal(signal.SIGTERM)
            self._set("draining")
            seconds = min(kill_after, self.launch.drain_seconds + _EXIT_SECONDS)
            await first_of(process.wait(), _until_overdue(seconds))
            if self._process is process:
                self.abort()
        await self.until_ready()

    async def relaunch(self, launch: Launch, kill_after: float) -> None:
        """Restart with other settings. If those fail, go back to the old ones, and then raise."""
        if self.state not in ("ready", "unlisted"):
            await self.until_ready()
        self._fallback, self._fallback_cause, self.launch = self.launch, "", launch
        try:
            await self.restart(kill_after)
        finally:
            self._fallback = None
        if self._fallback_cause:
            raise BatonError(self._fallback_cause)

    async def kill(self) -> None:
        self._stopping.set()
        self._signal(signal.SIGKILL)
        await asyncio.wait([self._running], timeout=_KILL_SECONDS)
        if not self._running.done():
            self._console.error(f"{self.launch.name} outlives SIGKILL, and is left behind")

    def abort(self) -> None:
        """Kill the process, which then counts as failed."""
        self._signal(signal.SIGKILL)

    def set_listed(self, is_listed: bool) -> None:
        state: State = "ready" if is_listed else "unlisted"
        if self.state in ("ready", "unlisted") and self.state != state:
            self._set(state)

    def _signal(self, number: signal.Signals) -> None:
        if self._process is None:
            return
        if (pid := self.member.pid) and pid != self._process.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
            if number == signal.SIGTERM:  # an MPI launcher would leave the worker no time to drain
                return
        self._process.send_signal(number)

    async def _run(self) -> str:
        """An error in the supervision itself is reported like a failure of the process."""
        try:
            return await self._supervise()
        except Exception as error:
            self.abort()
            self._process = None
            for line in traceback.format_exc().splitlines():
                self._console.log(line)
            return self._end("failed", f"the supervision of {self.launch.name} failed: {error!r}")

    async def _supervise(self) -> str:
        backoff = Backoff()
        while True:
            self._ready_at = math.inf
            try:
                await first_of(self._stopping.wait(), self._prepare(), self._prepare_timeout())
                if self._stopping.is_set():
                    return self._end("stopped", f"{self.launch.name} was stopped")
                status, cause = await self._run_once()
            except (BatonError, OSError) as error:
                status, cause = 1, f"{self.launch.name}: {error}"
            if self._is_asked_to_restart:
                self._is_asked_to_restart = False
                continue
            if self._fallback and not self._stopping.is_set():
                self.launch, self._fallback, self._fallback_cause = self._fallback, None, cause
                continue
            if self._stopping.is_set() or not self.may_restart:
                has_failed = status and not self._stopping.is_set()
                return self._end("failed" if has_failed else "stopped", cause)
            if self.launch.restart == "never" or (status == 0 and self.launch.restart != "always"):
                log = self._console.error if status else self._console.log
                log(cause)
                return self._end("failed" if status else "stopped", cause)
            # A failure for lack of disk space or descriptors does not count as a crash loop.
            is_shortage = resource_shortage(self._state_dir) is not None
            served_seconds = math.inf if is_shortage else time.monotonic() - self._ready_at
            delay = backoff.after_failure(served_seconds)
            if delay is None:
                self._console.error(f"Giving up after {MAX_RESTARTS} restarts: {cause}")
                return self._end("failed", cause)
            self._console.error(f"Restarting in {delay:g} s: {cause}")
            self._set("restarting")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay)
                return self._end("stopped", cause)

    async def _prepare(self) -> None:
        try:
            while problem := resource_shortage(self._state_dir):
                if not self.lacks_resources:
                    self._console.log(f"{self.launch.name} needs room to start: {problem}")
                self.lacks_resources = True
                await asyncio.sleep(_SHORTAGE_POLL_SECONDS)
        finally:
            self.lacks_resources = False
        if self._before_start:
            await self._before_start()

    async def _prepare_timeout(self) -> None:
        """Someone waits for a first start. A restart waits for as long as it takes."""
        await _until_overdue(0 if self.may_restart else self.launch.start_seconds)
        reason = resource_shortage(self._state_dir) or "etcd or NATS does not answer"
        raise BatonError(f"not started after {self._start_limit}: {reason}")

    @property
    def _start_limit(self) -> str:
        return f"{self.launch.start_seconds:g} s (the graph's `start-seconds`)"

    async def _run_once(self) -> tuple[int, str]:
        log = functools.partial(self._console.log, name=self.launch.name)
        self._is_overdue = False
        name = new_record()
        self._record = record = record_path(self._state_dir, name)
        launch = self._current_launch()
        environ = launch.environ({**self._environ, RECORD_VARIABLE: name})
        self._process = process = await Process.start(launch.command, environ, log)
        if self._stopping.is_set():  # asked to stop while there was no process to tell
            process.kill()
        self._set("starting")
        await first_of(process.wait(), self._watch(record))
        status = await process.wait()
        self._read_record()
        self._process = self._record = self._record_content = None
        with contextlib.suppress(OSError, BatonError):  # the next process to start does it too
            await in_thread(forget_dead, self._state_dir, self._environ)
        if self._is_overdue:
            return 1, f"{self.launch.name} was not ready after {self._start_limit}"
        return status, f"{self.launch.name} {await process.cause()}"

    def _current_launch(self) -> Launch:
        flag = _ROLE_FLAG + self._role
        argv = tuple(flag if word.startswith(_ROLE_FLAG) else word for word in self.launch.argv)
        return replace(self.launch, argv=argv)

    def _read_record(self) -> Member | None:
        """The process's record of itself, as it was when it could last be read."""
        with contextlib.suppress(OSError):
            if self._record and (report := read_record(self._record)):
                self._record_content, self._role = report, report.role
        return self._record_content

    async def _is_ready(self) -> bool:
        if self.launch.program:  # a server keeps no record, and is ready once it listens
            assert self.launch.host and self.launch.port
            return await accepts(self.launch.host, self.launch.port)
        report = self._read_record()
        return report is not None and report.state == "ready"

    async def _until_up(self) -> None:
        while not await self._is_ready():
            await asyncio.sleep(_POLL_SECONDS)
        self._ready_at = time.monotonic()
        self._set("ready")

    async def _watch(self, record: Path) -> None:
        """Kill a process that is late or frozen. It ends only by raising."""
        await first_of(self._until_up(), _until_overdue(self.launch.start_seconds))
        if self.state == "starting":
            self._is_overdue = True
        else:
            await _until_silent(record, lambda: self.launch.heartbeat_seconds)
            seconds = self.launch.heartbeat_seconds
            # Its requests migrate only once its connections close, so it must die.
            self._console.error(
                f"{self.launch.name} has been frozen for {seconds:g} s, so it is killed"
            )
        self.abort()
        await _until_overdue(_KILL_SECONDS)
        raise BatonError("it hangs and outlives SIGKILL, so it is left behind")

    def _end(self, state: State, cause: str) -> str:
        self._set(state)
        return cause

    def _set(self, state: State) -> None:
        self.state = state
        self._on_change()


class Backoff:
    """When to start a failed process again, and when to give up."""

    def __init__(self) -> None:
        self._failures = 0

    def after_failure(self, served_seconds: float) -> float | None:
        """Seconds to wait before the next start, or None in a crash loop."""
        if served_seconds >= STABLE_SECONDS:
            self._failures = 0
        self._failures += 1
        return None if self._failures > MAX_RESTARTS else 2.0 ** (self._failures - 2)


async def _until_overdue(seconds: float) -> None:
    """Return after that long. With 0, never."""
    if not seconds:
        await asyncio.Event().wait()
    for _ in range(math.ceil(seconds / _TICK_SECONDS)):
        await asyncio.sleep(_TICK_SECONDS)


async def _until_silent(record: Path, seconds: Callable[[], float]) -> None:
    """Return when the record has not been touched for that long, which may change. 0 is never."""
    last_beat, quiet_ticks = 0, 0
    while quiet_ticks * _TICK_SECONDS < (seconds() or math.inf):
        await asyncio.sleep(_TICK_SECONDS)
        with contextlib.suppress(OSError):  # this proves neither life nor death
            beat = record.stat().st_mtime_ns
            quiet_ticks = quiet_ticks + 1 if beat == last_beat else 0
            last_beat = beat
