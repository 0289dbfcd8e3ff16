"""Tells an engine that is frozen or hangs from one that is merely busy."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from baton.contract import ChildProcessClient, EngineClient

POLL_SECONDS = 0.25


class Vitals(NamedTuple):
    heartbeats: int
    cpu_seconds: float  # still grows while a call that holds the GIL stops the heartbeats
    progress: int | None
    threads: Mapping[str, int] = {}  # the progress of the engine's other threads


class Watchdog:
    """It counts polls instead of time, so that a pause of the whole worker is not a fault."""

    def __init__(self, freeze_seconds: float, step_seconds: float) -> None:
        self._freeze_seconds = freeze_seconds
        self._step_seconds = step_seconds
        self._last: Vitals | None = None
        self._frozen_for = self._stuck_for = 0.0
        self._threads_stuck_for: dict[str, float] = {}

    def poll(self, vitals: Vitals) -> str | None:
        """Call it every `POLL_SECONDS`. Return what is wrong with the engine, if anything."""
        last, self._last = self._last, vitals
        if last is None:
            return None
        silent = vitals.heartbeats == last.heartbeats
        frozen = silent and vitals.cpu_seconds == last.cpu_seconds
        stuck = vitals.progress == last.progress and (silent or vitals.progress is not None)
        self._frozen_for = self._frozen_for + POLL_SECONDS if frozen else 0
        self._stuck_for = self._stuck_for + POLL_SECONDS if stuck else 0
        self._threads_stuck_for = {
            name: self._threads_stuck_for.get(name, 0) + POLL_SECONDS
            for name, progress in vitals.threads.items()
            if last.threads.get(name) == progress
        }
        if 0 < self._freeze_seconds <= self._frozen_for:
            return f"it has been frozen for {self._freeze_seconds:g} s (--engine-freeze-seconds)"
        if 0 < self._step_seconds <= self._stuck_for:
            return f"a step has not ended in {self._step_seconds:g} s (--engine-step-seconds)"
        for name, seconds in self._threads_stuck_for.items():
            if 0 < self._step_seconds <= seconds:
                return (
                    f"its {name} thread has stood still for {seconds:g} s (--engine-step-seconds)"
                )
        return None


async def watch_engine(client: EngineClient, watchdog: Watchdog) -> None:
    """Give the engine up when the watchdog says so."""
    while not (problem := watchdog.poll(_vitals(client))):
        await asyncio.sleep(POLL_SECONDS)
    client.give_up(problem)


def _vitals(client: EngineClient) -> Vitals:
    cpu_seconds = 0.0
    if isinstance(client, ChildProcessClient):
        with contextlib.suppress(psutil.Error):  # the client reports an engine that has died
            times = psutil.Process(client.pid).cpu_times()
            cpu_seconds = times.user + times.system
    return Vitals(client.heartbeats, cpu_seconds, client.progress, client.thread_progress)
