"""Pulls in progress: read the blocks, then the lease word, and judge by the word."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from baton.transfer.events import Pull, PullEnded, PullSettled, TransferEvent
from baton.transfer.lease_words import LeaseWords
from baton.transfer.nixl_agent import NixlAgent, NixlError, Read, ReadFailed

logger = logging.getLogger(__name__)

_FLUSH_RETRY_SECONDS = 1
_OVERDUE_SECONDS = 60  # past the timeout


@dataclass(eq=False)
class _Progress:
    pull: Pull
    started: float
    read: Read | None = None
    word_address: int | None = None  # where the lease word lands, once the blocks have
    judged: bool = False
    failure: str | None = None  # of a read whose pieces may still land
    next_flush: float = 0.0
    overdue: bool = False


class Puller:
    def __init__(
        self,
        nixl_agent: NixlAgent,
        words: LeaseWords,
        timeout_seconds: float,
        post: Callable[[TransferEvent], None],
        clock: Callable[[], float],
    ) -> None:
        self._nixl = nixl_agent
        self._words = words
        self._timeout_seconds = timeout_seconds
        self._post = post
        self._clock = clock
        self._open: list[_Progress] = []

    @property
    def busy(self) -> bool:
        """Whether a request waits for a pull. Those that have failed are only watched."""
        return any(not progress.judged for progress in self._open)

    @property
    def peer_names(self) -> set[str]:
        """The peers of the pulls that have not settled."""
        return {progress.pull.lease.peer.name for progress in self._open}

    def start(self, pull: Pull) -> None:
        self._open.append(_Progress(pull, self._clock()))

    def poll(self) -> None:
        for progress in list(self._open):
            if progress.failure is None:
                self._follow(progress)
            if progress.failure is not None:
                self._drain(progress)
        for progress in self._open:
            self._warn_if_overdue(progress)

    def _warn_if_overdue(self, progress: _Progress) -> None:
        seconds = self._clock() - progress.started
        if not progress.overdue and seconds > self._timeout_seconds + _OVERDUE_SECONDS:
            progress.overdue = True
            logger.warning(
                "%d blocks are still held for a read that began %d s ago and may yet write to "
                "them; restarting its %s worker frees them",
                len(progress.pull.targets),
                seconds,
                progress.pull.source,
            )

    def _follow(self, progress: _Progress) -> None:
        source = f"the {progress.pull.source} worker"
        try:
            if self._advance(progress):
                self._settle(progress, self._word_failure(progress))
            elif self._clock() - progress.started > self._timeout_seconds:
                seconds = f"{self._timeout_seconds:g} s"
                self._judge(progress, f"{source} did not answer within {seconds}")
        except NixlError as error:
            failure = f"{source} could not be read ({error})"
            if isinstance(error, ReadFailed):
                progress.read, progress.failure = None, failure
            else:
                self._settle(progress, failure)

    def _drain(self, progress: _Progress) -> None:
        """Keep the targets and the word until no piece of the failed read can land."""
        if self._is_flushed(progress) or (
            progress.read is None and self._nixl.is_cut_off(progress.pull.lease.peer)
        ):
            self._nixl.finish_copies()
            self._settle(progress, progress.failure)
        else:
            self._judge(progress, progress.failure)

    def _is_flushed(self, progress: _Progress) -> bool:
        """Read the word once more: that read ends only after all earlier ones have."""
        try:
            if progress.read is None:
                if self._clock() < progress.next_flush:
                    return False
                progress.read = self._read_word(progress)
            return self._nixl.is_done(progress.read)
        except NixlError:
            progress.read, progress.next_flush = None, self._clock() + _FLUSH_RETRY_SECONDS
            return False

    def _advance(self, progress: _Progress) -> bool:
        """Go as far as is possible now, and return whether nothing is left to read."""
        pull, nixl_agent = progress.pull, self._nixl
        if not pull.targets:
            return True
        if progress.read is None:
            progress.read = nixl_agent.read_blocks(pull.lease.peer, pull.sources, pull.targets)
        if not nixl_agent.is_done(progress.read):
            return False
        if progress.word_address is not None or progress.judged:
            return True
        progress.read = self._read_word(progress)
        return nixl_agent.is_done(progress.read)

    def _read_word(self, progress: _Progress) -> Read:
        if progress.word_address is None:
            progress.word_address = self._words.take()
        lease = progress.pull.lease
        return self._nixl.read_word(lease.peer, lease.word_address, progress.word_address)

    def _word_failure(self, progress: _Progress) -> str | None:
        address = progress.word_address
        if address is None or self._words.read(address) == progress.pull.lease.word:
            return None
        return "its lease had ended before the pull did (see --kv-lease-seconds)"

    def _settle(self, progress: _Progress, failure: str | None) -> None:
        self._open.remove(progress)
        if progress.word_address is not None:
            self._words.clear(progress.word_address)
        self._post(PullSettled(progress.pull))
        self._judge(progress, failure)

    def _judge(self, progress: _Progress, failure: str | None) -> None:
        if not progress.judged:
            progress.judged = True
            num_bytes = len(progress.pull.targets) * self._nixl.pool.block_bytes
            seconds = self._clock() - progress.started
            self._post(PullEnded(progress.pull, failure, num_bytes, seconds))
