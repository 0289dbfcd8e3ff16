"""The engine's part in a split request: it issues tickets, and pulls the KV cache behind them."""

import logging
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from baton.cause_log import CauseLog
from baton.contract import FirstToken, Layout, Lease, Ticket, TransferReport
from baton.engines.builtin.core import (
    BlockPool,
    LoadCallback,
    SampledToken,
    Sequence,
    SequenceGroup,
)
from baton.transfer.events import LeaseEnded, Pull, PullEnded, PullSettled, TransferEvent

logger = logging.getLogger(__name__)

_FALLBACK = (
    "Computing a prompt here instead of pulling its KV cache, because %s. Repeats are only "
    'counted, in baton_kv_transfers_total{outcome="recomputed"}.'
)


class Transport(Protocol):
    """`TransferAgent`: prefill grants a lease, and decode keeps it alive, pulls and releases it."""

    def grant(self, blocks: list[int]) -> Lease: ...
    def keep(self, lease: Lease) -> None: ...
    def pull(self, pull: Pull) -> None: ...
    def release(self, lease: Lease) -> None: ...
    def thread_progress(self) -> dict[str, int]: ...
    def close(self) -> None: ...


class _PendingLoad(NamedTuple):
    group: SequenceGroup
    on_done: LoadCallback


class Handoff:
    """The `KVSource` for tickets, on the engine's thread. With no transport it leases nothing."""

    def __init__(self, layout: Layout, pool: BlockPool, transport: Transport | None) -> None:
        self.expired_leases = 0
        self.layout = layout
        self._pool = pool
        self._transport = transport
        self._leases: dict[SequenceGroup, Lease] = {}  # of the prompts that are still to arrive
        self._loads: dict[Pull, _PendingLoad] = {}
        self._open_pulls: dict[Pull, bool] = {}  # those that may still write: whether each failed
        self._reports: list[TransferReport] = []
        self._causes = CauseLog(logger, _FALLBACK)

    @property
    def num_stuck_blocks(self) -> int:
        """Those that a read which timed out or failed may still write to."""
        return sum(len(pull.local_blocks) for pull, failed in self._open_pulls.items() if failed)

    def issue_ticket(self, group: SequenceGroup, first_tokens: Iterable[SampledToken]) -> Ticket:
        lease, blocks = None, group.sequences[0].block_table
        if self._transport is not None:
            self._pool.lease(blocks)
            lease = self._transport.grant(blocks)
        return Ticket(
            self.layout,
            group.prompt_len,
            group.cached_tokens,
            tuple(FirstToken(token.token_id, token.logprobs) for token in first_tokens),
            lease,
            images=tuple(placed.image for placed in group.images),
            prompt_logprobs=group.reported_prompt_logprobs(),
        )

    def add(self, group: SequenceGroup, lease: Lease) -> None:
        """Offer the group's prompt to the scheduler, from a prefill worker's leased blocks."""
        self._leases[group] = lease

    def num_matched_tokens(self, sequence: Sequence, start: int) -> int | None:
        group = sequence.group
        return group.prompt_len - start if group in self._leases else None

    def load(self, sequence: Sequence, start: int, end: int, on_done: LoadCallback) -> None:
        assert self._transport is not None
        lease = self._leases[sequence.group]
        needed = slice(start // self._pool.block_size, self._pool.blocks_for(end))
        # The pull has references of its own, since a read can outlive its request.
        local_blocks = self._pool.hold(sequence.block_table[needed])
        pull = Pull(lease, lease.blocks[needed], tuple(local_blocks))
        self._loads[pull] = _PendingLoad(sequence.group, on_done)
        self._open_pulls[pull] = False
        self._transport.pull(pull)

    def handle(self, event: TransferEvent) -> SequenceGroup | None:
        """Return the group whose prompt has now arrived, if any."""
        match event:
            case LeaseEnded():
                self._pool.release(event.blocks, leased=True)
                if event.expired:
                    self.expired_leases += 1
                    logger.info("A lease expired: no decode worker renewed or released it")
            case PullSettled():
                del self._open_pulls[event.pull]
                self._pool.release(event.pull.local_blocks)
            case PullEnded():
                return self._end_pull(event)
        return None

    def abort(self, group: SequenceGroup) -> None:
        """The group ends. If its prompt has not arrived, prefill gets its blocks back at once."""
        if group in self._leases:
            self._release_lease(group)
            self._reports.append(TransferReport("cancelled"))

    def break_deadlock(self, waiting: Iterable[SequenceGroup]) -> None:
        """Give up the pulls of groups that wait for room in a pool which leases have filled.

        After a change of role those leases may be their own, or those of a worker that waits in
        the same way. They would then be renewed for ever.
        """
        for group in waiting:
            if group in self._leases:
                self._release_lease(group)
                self.report_recompute("this worker's own leases leave no room for a pull")

    def report_recompute(self, cause: str) -> None:
        self._reports.append(TransferReport("recomputed"))
        self._causes.note(cause)

    def take_reports(self) -> tuple[TransferReport, ...]:
        reports, self._reports = tuple(self._reports), []
        return reports

    def _end_pull(self, event: PullEnded) -> SequenceGroup | None:
        if event.pull in self._open_pulls:
            self._open_pulls[event.pull] = True
        group, on_done = self._loads.pop(event.pull)
        if group.ended:
            return None
        self._release_lease(group)
        on_done(event.failure is None)
        if event.failure is not None:
            self.report_recompute(event.failure)
            return None
        self._reports.append(_report_of(event))
        return group

    def _release_lease(self, group: SequenceGroup) -> None:
        assert self._transport is not None
        self._transport.release(self._leases.pop(group))


def _report_of(event: PullEnded) -> TransferReport:
    if event.transport is None:  # a pull of no blocks has taken no transport
        name = "NIXL" if event.num_bytes else None
        return TransferReport("ok", event.num_bytes, event.seconds, name)
    name, is_direct = event.transport.name, event.transport.is_direct
    return TransferReport("ok", event.num_bytes, event.seconds, name, is_direct)
