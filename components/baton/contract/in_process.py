"""A client whose engine runs on a thread of this process."""

import asyncio
import contextlib
import logging

from baton.contract.background import start_thread
from baton.contract.client import EngineClient
from baton.contract.engine import Engine, host_engine
from baton.contract.messages import Command, EngineFailed, EngineSpec, Report, Shutdown

logger = logging.getLogger(__name__)

_JOIN_SECONDS = 30


class InProcessClient(EngineClient):
    _engine: Engine | None = None
    _has_loaded = False

    async def _launch(self, spec: EngineSpec) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = start_thread("engine", lambda: self._host(spec), self._report_failure)

    def _host(self, spec: EngineSpec) -> None:
        host_engine(spec, self._report, self._set_engine)
        self._report(EngineFailed("the engine stopped"))
        self._engine = None  # a closed client must not keep the weights alive

    def _set_engine(self, engine: Engine) -> None:
        self._engine, self._has_loaded = engine, True
        if self._ended.is_set():  # closed while it was loading
            engine.send(Shutdown())

    def _report(self, report: Report) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody listens
            self._loop.call_soon_threadsafe(self._receive_or_fail, report)

    def _receive_or_fail(self, report: Report) -> None:
        try:
            self._receive(report)
        except Exception as error:  # the batch's other frames are lost with it
            self._fail(error)

    def _report_failure(self, error: BaseException) -> None:
        logger.error("The engine failed", exc_info=error)
        self._report(EngineFailed(f"{type(error).__name__}: {error}"))

    def _send(self, command: Command) -> None:
        if (engine := self._engine) is None:
            return
        try:
            engine.send(command)
        except Exception as error:
            self._report_failure(error)
            with contextlib.suppress(Exception):
                engine.send(Shutdown())

    async def _join(self) -> None:
        if not self._has_loaded:  # loading cannot be interrupted, so it is not waited for
            return
        # A process that exits while the thread is still freeing tensors is aborted.
        # Polled, since a join on another thread would hold up the exit if the engine hangs.
        deadline = self._loop.time() + _JOIN_SECONDS
        while self._thread.is_alive() and self._loop.time() < deadline:
            await asyncio.sleep(0.005)
