"""The other ranks' processes, as rank 0 runs them. The engine dies with any of them."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Pipe, wait
from types import TracebackType
from typing import Self

import msgspec
import psutil
import torch

from baton.contract import StartError
from baton.contract.background import start_thread
from baton.contract.child_process import describe_end
from baton.contract.log_format import logs_json
from baton.engines.builtin.core import SchedulerOutput
from baton.engines.builtin.options import BuiltinOptions
from baton.engines.builtin.ranks import messages
from baton.engines.builtin.ranks.messages import HEARTBEAT_SECONDS, Channel
from baton.runtime import die_with_parent
from baton.transfer.events import PullEnded, PullSettled

_EXIT_SECONDS = 5
_CAUSE_SECONDS = 1  # a collective may fail a moment before the end of a rank is seen


class _Follower:
    def __init__(self, start: messages.Start) -> None:
        self.rank = start.rank
        self.ready: messages.Ready | None = None
        self.threads: dict[str, int] = {}
        self.heartbeats = 0
        self._vitals, self._frozen_seconds = (0, 0.0), 0.0
        (self.steps, their_steps), (control, their_control) = Pipe(), Pipe()
        self.control = Channel(control, messages.Report)
        with their_steps, their_control:
            descriptors = (their_control.fileno(), their_steps.fileno())
            self.process = subprocess.Popen(
                [
                    *die_with_parent.launcher(),
                    *(sys.executable, "-P", "-m", "baton.engines.builtin.ranks.follower_main"),
                    *map(str, (start.rank, *descriptors)),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=(*descriptors, start.store_descriptor, start.words_descriptor),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TQDM_DISABLE": "1"},
            )
        self.control.send(start)

    def poll_frozen_seconds(self) -> float:
        """It counts polls, so that a pause of all ranks is no fault. A long call may hold the GIL
        and stop the heartbeats, but takes processor time.
        """
        process = psutil.Process(self.process.pid)
        vitals = (self.heartbeats, sum(process.cpu_times()[:2]))
        # Until its imports are done it sends no heartbeat, and may just wait for a slow disk.
        is_due = self.heartbeats > 0 or process.status() == psutil.STATUS_STOPPED
        is_frozen = is_due and vitals == self._vitals
        self._vitals = vitals
        self._frozen_seconds = self._frozen_seconds + HEARTBEAT_SECONDS if is_frozen else 0
        return self._frozen_seconds

    def wait(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        return self.process.returncode


class Followers:
    """Leaving its `with` block ends them, and gives a rank's failure in place of what it caused."""

    def __init__(
        self, options: BuiltinOptions, devices: list[str], on_failure: Callable[[str], None]
    ) -> None:
        """`devices` are those of the ranks from 1 on. `on_failure` is called on another thread."""
        self.on_pull_event: Callable[[PullEnded | PullSettled], None] = lambda _: None
        self.on_copy_ended: Callable[[int], None] = lambda _: None
        # These files have no names, so not even a SIGKILL leaves them behind.
        self.words_descriptor = os.memfd_create("baton-lease-words")
        self.store_descriptor = os.memfd_create("baton-ranks")
        self._on_failure = on_failure
        self._freeze_seconds = options.engine_freeze_seconds
        self._failure: str | None = None
        self._closing = False
        self._changed = threading.Condition()
        self._followers = [
            _Follower(
                messages.Start(
                    msgspec.structs.replace(options, device=device),
                    rank,
                    self.store_descriptor,
                    self.words_descriptor,
                    torch.get_num_threads(),
                    logs_json(),
                )
            )
            for rank, device in enumerate(devices, start=1)
        ]
        self._threads = [
            start_thread(name, target, lambda error: self._fail(f"{type(error).__name__}: {error}"))
            for name, target in (("ranks", self._listen), ("rank watchdog", self._watch))
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._changed:
            if error is not None:
                self._changed.wait_for(lambda: self._failure, _CAUSE_SECONDS)
            self._closing = True
            self._changed.notify_all()
        self._kill()
        for thread in self._threads:
            thread.join(_EXIT_SECONDS)
        for follower in self._followers:
            follower.wait()
        if self._failure is not None:
            raise StartError(self._failure) from None

    def wait_until_ready(self) -> list[messages.Ready]:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or all(f.ready for f in self._followers))
        if self._failure is not None:
            raise StartError(self._failure)
        return [follower.ready for follower in self._followers if follower.ready]

    def send_step(self, step: SchedulerOutput, num_image_rows: int) -> None:
        messages.send_step((follower.steps for follower in self._followers), step, num_image_rows)

    def send_update(self, folder: str) -> None:
        for follower in self._followers:
            follower.steps.send_bytes(msgspec.msgpack.encode(messages.Update(folder)))

    def send(self, rank: int, command: messages.Command) -> None:
        self._followers[rank - 1].control.send(command)

    def thread_progress(self) -> dict[str, int]:
        return {
            f"rank {follower.rank}'s {name}": count
            for follower in self._followers
            for name, count in follower.threads.items()
        }

    def _listen(self) -> None:
        while self._failure is None:
            readable = wait([follower.control.connection for follower in self._followers])
            for follower in self._followers:
                if follower.control.connection in readable:
                    try:
                        report = follower.control.receive()
                    except (EOFError, OSError):
                        self._fail(f"rank {follower.rank} {describe_end(follower.wait())}")
                        return
                    self._handle(follower, report)

    def _handle(self, follower: _Follower, report: messages.Report) -> None:
        match report:
            case messages.Heartbeat():
                follower.heartbeats += 1
                follower.threads = report.threads
            case messages.PartEnded() | messages.PartSettled():
                self.on_pull_event(report.event)
            case messages.CopyEnded():
                self.on_copy_ended(report.number)
            case messages.Ready():
                with self._changed:
                    follower.ready = report
                    self._changed.notify_all()
            case messages.Failed():
                self._fail(f"rank {follower.rank} failed: {report.cause}")

    def _watch(self) -> None:
        limit = self._freeze_seconds
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._closing, HEARTBEAT_SECONDS):
                    return
            for follower in self._followers:
                with contextlib.suppress(psutil.Error):  # `_listen` reports a rank that has died
                    if 0 < limit <= follower.poll_frozen_seconds():
                        self._fail(
                            f"rank {follower.rank} has been frozen for {limit:g} s "
                            "(--engine-freeze-seconds)"
                        )

    def _fail(self, cause: str) -> None:
        """The engine's own thread cannot be the one to tell, since it may wait for that rank."""
        with self._changed:
            if self._failure is not None or self._closing:
                return
            self._failure = cause
            self._changed.notify_all()
        self._on_failure(cause)
        self._kill()

    def _kill(self) -> None:
        for follower in self._followers:
            follower.process.kill()
