"""Pulls in progress: read the blocks, then the lease word, which shows whether they count."""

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
class _OpenPull:
    pull: Pull
    started: float
    read: Read | None = None
    word_address: int | None = None  # where the lease word lands, once the blocks have
    reported: bool = False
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
        self._open: list[_OpenPull] = []

    @property
    def busy(self) -> bool:
        """Whether a request waits for a pull. Those that have failed are only watched."""
        return any(not state.reported for state in self._open)

    @property
    def peer_names(self) -> set[str]:
        """The peers of the pulls that have not settled."""
        return {state.pull.lease.peer.name for state in self._open}

    def start(self, pull: Pull) -> None:
        self._open.append(_OpenPull(pull, self._clock()))

    def poll(self) -> None:
        for state in list(self._open):
            if state.failure is None:
                self._poll_active(state)
            if state.failure is not None:
                self._poll_failed(state)
        for state in self._open:
            self._warn_if_overdue(state)

    def _warn_if_overdue(self, state: _OpenPull) -> None:
        seconds = self._clock() - state.started
        if not state.overdue and seconds > self._timeout_seconds + _OVERDUE_SECONDS:
            state.overdue = True
            logger.warning(
                "%d blocks are still held for a read that began %d s ago and may yet write to "
                "them; restarting its %s worker frees them",
                len(state.pull.local_blocks),
                seconds,
                state.pull.peer_role,
            )

    def _poll_active(self, state: _OpenPull) -> None:
        peer = f"the {state.pull.peer_role} worker"
        try:
            if self._continue_reading(state):
                self._settle(state, self._word_failure(state))
            elif self._clock() - state.started > self._timeout_seconds:
                seconds = f"{self._timeout_seconds:g} s"
                self._report(state, f"{peer} did not answer within {seconds}")
        except NixlError as error:
            failure = f"{peer} could not be read ({error})"
            if isinstance(error, ReadFailed):
                state.read, state.failure = None, failure
            else:
                self._settle(state, failure)

    def _poll_failed(self, state: _OpenPull) -> None:
        """Keep the local blocks and the word until no piece of the failed read can land."""
        if self._is_flushed(state) or (
            state.read is None and self._nixl.is_connection_closed(state.pull.lease.peer)
        ):
            self._nixl.finish_copies()
            self._settle(state, state.failure)
        else:
            self._report(state, state.failure)

    def _is_flushed(self, state: _OpenPull) -> bool:
        """Read the word once more: that read ends only after all earlier ones have."""
        try:
            if state.read is None:
                if self._clock() < state.next_flush:
                    return False
                state.read = self._read_word(state)
            return self._nixl.is_done(state.read)
        except NixlError:
            state.read, state.next_flush = None, self._clock() + _FLUSH_RETRY_SECONDS
            return False

    def _continue_reading(self, state: _OpenPull) -> bool:
        """Go as far as is possible now, and return whether nothing is left to read."""
        pull, nixl_agent = state.pull, self._nixl
        if not pull.local_blocks:
            return True
        if state.read is None:
            state.read = nixl_agent.read_blocks(
                pull.lease.peer, pull.remote_blocks, pull.local_blocks, pull.part
            )
        if not nixl_agent.is_done(state.read):
            return False
        if state.word_address is not None or state.reported:
            return True
        state.read = self._read_word(state)
        return nixl_agent.is_done(state.read)

    def _read_word(self, state: _OpenPull) -> Read:
        if state.word_address is None:
            state.word_address = self._words.take()
        lease = state.pull.lease
        return self._nixl.read_word(lease.peer, lease.word_address, state.word_address)

    def _word_failure(self, state: _OpenPull) -> str | None:
        address = state.word_address
        if address is None or self._words.read(address) == state.pull.lease.word:
            return None
        return "its lease had ended before the pull did (see --kv-lease-seconds)"

    def _settle(self, state: _OpenPull, failure: str | None) -> None:
        self._open.remove(state)
        if state.word_address is not None:
            self._words.clear(state.word_address)
        self._post(PullSettled(state.pull))
        self._report(state, failure)

    def _report(self, state: _OpenPull, failure: str | None) -> None:
        if not state.reported:
            state.reported = True
            part = state.pull.part
            block_bytes = self._nixl.pool.block_bytes if part is None else part.num_bytes
            num_bytes = len(state.pull.local_blocks) * block_bytes
            seconds = self._clock() - state.started
            self._post(PullEnded(state.pull, failure, num_bytes, seconds, self._nixl.transport()))
