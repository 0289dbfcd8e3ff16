"""One run of one of a graph's processes. It cannot outlive the supervisor."""

import asyncio
import contextlib
import errno
import os
import shutil
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from baton.errors import BatonError
from baton.graph.plan.launch_plan import Launch
from baton.graph.supervisor.console import LineSplitter
from baton.runtime import die_with_parent
from baton.runtime.lifecycle import ERROR_PREFIX
from baton.runtime.logs import is_routine

_LAST_OUTPUT_SECONDS = 1


class Process:
    _process: asyncio.subprocess.Process

    def __init__(self, log: Callable[[str], None], verbose: bool) -> None:
        self._log = log
        self._verbose = verbose
        self._lines = LineSplitter()
        self._last_line = self._error = ""
        self._output_ended = asyncio.Event()

    @classmethod
    async def start(
        cls,
        launch: Launch,
        environ: Mapping[str, str],
        log: Callable[[str], None],
        program: Sequence[str] = (),
    ) -> Self:
        """`program` is a server, such as etcd, to run in place of the launch's module."""
        # -P keeps a `worker.py` in the current directory from being run in our place.
        command = program or (*launch.wrapper, sys.executable, "-P", "-m", launch.module)
        environ = {**environ, **launch.env, **launch.wrapper_env}
        if program:  # it downloads nothing, and etcd would ask a proxy for its own address
            environ |= {"no_proxy": "*", "NO_PROXY": "*"}
        if not shutil.which(command[0], os.F_OK, environ.get("PATH", os.defpath)):
            raise BatonError(f"cannot run {command[0]}: {os.strerror(errno.ENOENT)}")
        self = cls(log, verbose=bool(environ.get("DYN_LOG")))
        # Not asyncio's own pipe, with which `wait` would also wait for the process's children.
        ours, theirs = os.pipe()
        try:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-S", die_with_parent.__file__, str(os.getpid())),
                *(*command, *launch.argv, *launch.wrapper_end),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=theirs,
                stderr=theirs,
                env=environ,
                start_new_session=True,  # Ctrl-C is for the supervisor, which stops them in order
            )
        except OSError as error:
            os.close(ours)
            raise BatonError(f"cannot run {command[0]}: {error.strerror}") from None
        finally:
            os.close(theirs)
        asyncio.get_running_loop().add_reader(ours, self._read, ours)
        return self

    @property
    def pid(self) -> int:
        return self._process.pid

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    async def wait(self) -> int:
        """Wait for the process to end, then end whatever it started."""
        status = await self._process.wait()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        return status

    async def cause(self) -> str:
        """How the process ended, with the error that it printed."""
        status = await self._process.wait()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._output_ended.wait(), _LAST_OUTPUT_SECONDS)
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        detail = (self._error or self._last_line) if status else ""
        return f"exited with status {status}" + (f": {detail}" if detail else "")

    def _signal(self, number: signal.Signals) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _read(self, descriptor: int) -> None:
        data = os.read(descriptor, 2**16)
        for line in self._lines.feed(data):
            if is_routine(line) and not self._verbose:
                continue
            self._log(line)
            self._last_line = line
            if line.startswith(ERROR_PREFIX):
                self._error = line.removeprefix(ERROR_PREFIX)
        if not data:
            asyncio.get_running_loop().remove_reader(descriptor)
            os.close(descriptor)
            self._output_ended.set()
