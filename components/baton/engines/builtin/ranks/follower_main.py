"""The process of a rank other than 0. It runs the steps, pulls and copies that rank 0 sends."""

import contextlib
import logging
import os
import signal
import sys
import time
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

import torch

from baton.contract import StartError
from baton.contract.background import start_thread
from baton.contract.log_format import start_logging
from baton.engines.builtin.executor.host_memory import HostMemory
from baton.engines.builtin.ranks import messages
from baton.engines.builtin.ranks.messages import HEARTBEAT_SECONDS, Channel
from baton.engines.builtin.start import (
    host_cache_blocks,
    join_ranks,
    start_agent,
    start_errors,
    start_rank,
)
from baton.engines.builtin.updates.updater import WeightUpdater
from baton.transfer.agent import TransferAgent
from baton.transfer.events import PullEnded, PullSettled, TransferCrashed, TransferEvent

logger = logging.getLogger("baton.engines.builtin.ranks")

# A collective fails on every rank when one has died, and that one's end is the cause to report.
_FAILURE_DELAY_SECONDS = 0.5


class _Follower:
    def __init__(self, control: Channel, steps: Channel) -> None:
        self._control = control
        self._steps = steps
        self._agent: TransferAgent | None = None
        self._host_memory: HostMemory | None = None

    def run(self) -> NoReturn:
        try:
            self._serve(self._control.receive())
        except BaseException as error:
            self._fail(error)

    def _serve(self, start: messages.Start) -> NoReturn:
        start_logging(logging.WARNING, start.logs_json)
        start_thread("commands", self._take_commands, self._fail)
        start_thread("heartbeat", self._send_heartbeats, self._fail)
        torch.set_num_threads(start.num_threads)
        options = start.options
        with start_errors():
            rank = start_rank(options, join_ranks(options, start.store_descriptor, start.rank))
            self._agent, _ = start_agent(options, rank.cache, self._post, start.words_descriptor)
            if num_blocks := host_cache_blocks(options, rank.cache.spec):
                self._host_memory = HostMemory(rank.cache.blocks, num_blocks, self._fail)
        if self._agent is None:
            self._control.send(messages.Ready(None, 0))
        else:
            self._control.send(messages.Ready(self._agent.peer, self._agent.words_address))
        updater = WeightUpdater(options, rank.model)
        while True:
            message: messages.Step | messages.Update = self._steps.receive()
            if isinstance(message, messages.Update):
                updater.update(message.folder, rank.info.layout)
            else:
                rank.runner.follow(message.step, message.num_image_rows)

    def _take_commands(self) -> None:
        while True:
            command = self._control.receive()
            if isinstance(command, messages.StartCopy):
                assert self._host_memory is not None
                report = partial(self._control.send, messages.CopyEnded(command.number))
                self._host_memory.start(command.copy, report)
                continue
            assert self._agent is not None
            if isinstance(command, messages.StartPull):
                self._agent.pull(command.pull)
            else:
                self._agent.expect_reads()

    def _send_heartbeats(self) -> None:
        while True:
            threads = {} if self._agent is None else self._agent.thread_progress()
            if self._host_memory is not None:
                threads |= self._host_memory.thread_progress()
            self._control.send(messages.Heartbeat(threads))
            time.sleep(HEARTBEAT_SECONDS)

    def _post(self, event: TransferEvent | TransferCrashed) -> None:
        match event:
            case PullEnded():
                self._control.send(messages.PartEnded(event))
            case PullSettled():
                self._control.send(messages.PartSettled(event))
            case TransferCrashed():
                self._fail(event.error)

    def _fail(self, error: BaseException) -> NoReturn:
        time.sleep(_FAILURE_DELAY_SECONDS)
        if isinstance(error, StartError):
            cause = str(error)
        else:
            cause = f"{type(error).__name__}: {error}"
            logger.error("A rank failed", exc_info=error)
        with contextlib.suppress(OSError):
            self._control.send(messages.Failed(cause))
        os._exit(1)  # native threads can hang in the interpreter's teardown


def main() -> NoReturn:
    _, control, steps = map(int, sys.argv[1:])  # the rank is there for those who list processes
    for descriptor in (control, steps):
        os.set_inheritable(descriptor, False)
    # A signal to the whole process group must leave the ranks running while the worker drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    _Follower(
        Channel(Connection(control), messages.Command),
        Channel(Connection(steps), messages.Step | messages.Update),
    ).run()


if __name__ == "__main__":
    main()
