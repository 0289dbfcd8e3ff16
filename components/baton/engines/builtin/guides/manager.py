"""Gets guided sequences their masks, each request through a thread and a process of its own."""

import logging
import threading
from collections.abc import Callable
from queue import Queue
from typing import NamedTuple

from baton.contract import Failure
from baton.contract.background import DaemonPool
from baton.engines.builtin.core import Sequence, SequenceGroup
from baton.engines.builtin.guides import guide_process
from baton.engines.builtin.guides.guide_process import (
    GuideProcess,
    GuideProcesses,
    MaskReply,
    MaskRequest,
)

logger = logging.getLogger(__name__)

_NO_PROCESS = Failure("overloaded", "no process or thread could be started to follow the guide")


class MasksReady(NamedTuple):
    group: SequenceGroup
    masks: dict[Sequence, list[bytes]]  # for the next token, and then those along its draft
    failure: Failure | None = None


class MasksOverdue(NamedTuple):
    """The masks have taken long, and are still being computed."""

    group: SequenceGroup


Post = Callable[[MasksReady | MasksOverdue], None]


class StructuredOutputManager:
    """Use it on the engine's thread. Each request gets a `MasksReady`, unless its group ends."""

    def __init__(self, processes: GuideProcesses, post: Post) -> None:
        self._processes = processes
        self._post = post
        self._threads = DaemonPool("guide", processes.capacity)
        self._clients: dict[SequenceGroup, _GuideClient] = {}

    @property
    def queued(self) -> list[SequenceGroup]:
        """The groups that wait for another guided group to end."""
        return list(self._clients)[self._processes.capacity :]

    def request_masks(self, group: SequenceGroup, sequences: list[Sequence]) -> None:
        if group not in self._clients:
            client = _GuideClient(group, self._processes, self._post)
            try:
                self._threads.submit(client.run)
            except RuntimeError:
                self._post(MasksReady(group, {}, _NO_PROCESS))
                return
            self._clients[group] = client
        self._clients[group].requests.put(sequences)

    def abort(self, group: SequenceGroup) -> None:
        if client := self._clients.pop(group, None):
            client.stop()

    def close(self) -> None:
        for group in list(self._clients):
            self.abort(group)
        self._threads.close()
        self._processes.close()


class _StoppedError(Exception):
    """The group has ended."""


class _GuideClient:
    """Passes one group's requests for masks to a process, and the replies back."""

    def __init__(self, group: SequenceGroup, processes: GuideProcesses, post: Post) -> None:
        self.requests: Queue[list[Sequence] | None] = Queue()
        self._group = group
        self._processes = processes
        self._post = post
        self._process: GuideProcess | None = None
        self._sent: dict[Sequence, int] = {}  # how many of its tokens the process knows
        self._lock = threading.Lock()  # so that `stop` never kills a process that has moved on
        self._busy = False
        self._stopped = False

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._busy and self._process is not None:
                self._process.kill()
        self.requests.put(None)

    def run(self) -> None:
        try:
            while (sequences := self.requests.get()) is not None and not self._stopped:
                ready = self._compute_masks(sequences)
                self._post(ready)
                if ready.failure is not None:
                    break
        except BaseException as error:  # the pool would keep it to itself, and the group would hang
            if not self._stopped:
                logger.exception("Request %s got no mask", self._group.request.request_id)
                failure = Failure("internal", f"following the guide failed: {error!r}")
                self._post(MasksReady(self._group, {}, failure))
        finally:
            if self._process is not None:
                self._processes.give_back(self._process)

    def _compute_masks(self, sequences: list[Sequence]) -> MasksReady:
        try:
            # A process may have been killed from outside, so only a second death is the guide's.
            reply = self._ask(sequences, fresh=False) or self._ask(sequences, fresh=True)
        except guide_process.NoProcessError as error:
            logger.warning("Request %s got no process: %s", self._group.request.request_id, error)
            return MasksReady(self._group, {}, _NO_PROCESS)
        except TimeoutError:
            seconds = guide_process.MAX_GUIDE_SECONDS
            return self._refusal(f"the guide takes too long; the limit is {seconds} s a token")
        if reply is None:
            size = guide_process.MAX_GUIDE_BYTES // 2**20
            return self._refusal(
                f"the guide crashes llguidance or takes too much memory; the limit is {size:,} MiB"
            )
        if reply.problem is not None:
            return self._refusal(reply.problem)
        return MasksReady(self._group, dict(zip(sequences, reply.masks, strict=True)))

    def _refusal(self, problem: str) -> MasksReady:
        return MasksReady(self._group, {}, Failure("invalid_request", problem))

    def _ask(self, sequences: list[Sequence], fresh: bool) -> MaskReply | None:
        """None if the process has died. A mask follows from the tokens, so another can go on."""
        guide = None
        if self._process is None:
            self._process, self._sent = self._processes.take(fresh), {}
            guide = self._group.request.sampling.guide
        new_tokens, drafts = {}, {}
        for sequence in sequences:  # none of them grows until it has its mask
            known = self._sent.get(sequence, self._group.output_start)
            new_tokens[sequence.choice] = sequence.token_ids[known:]
            self._sent[sequence] = len(sequence.token_ids)
            if sequence.draft is not None and not fresh:  # a draft may be what stopped the last
                drafts[sequence.choice] = sequence.draft.token_ids
        self._set_busy(True)
        try:
            reply = self._process.ask(MaskRequest(guide, new_tokens, drafts), self._report_overdue)
        except ConnectionError:
            reply = None
        except TimeoutError:
            if not any(drafts.values()):
                raise
            reply = None
        self._set_busy(False)
        if reply is None:
            self._process.close()
            self._process = None
        return reply

    def _report_overdue(self) -> None:
        self._post(MasksOverdue(self._group))

    def _set_busy(self, busy: bool) -> None:
        with self._lock:
            if self._stopped:
                assert self._process is not None
                self._process.reusable = False  # `stop` may have killed it
                raise _StoppedError
            self._busy = busy
