"""The engine's part in a split request: tickets on prefill, pulls and their fallback on decode."""

import logging
from collections.abc import Sequence as Items
from typing import Protocol

from baton.cause_log import CauseLog
from baton.contract import (
    EngineInfo,
    FirstToken,
    Lease,
    Ticket,
    TransferReport,
)
from baton.engines.builtin.core.scheduler import Scheduler
from baton.engines.builtin.core.sequence import Sequence, SequenceGroup
from baton.engines.builtin.core.step import SampledToken
from baton.transfer.events import LeaseEnded, Pull, PullEnded, PullSettled, TransferEvent

logger = logging.getLogger(__name__)

_FALLBACK = (
    "Computing a prompt here instead of pulling its KV cache, because %s. Repeats are only "
    'counted, in baton_kv_transfers_total{outcome="recomputed"}.'
)


class Transport(Protocol):
    """See `baton.transfer.agent.TransferAgent`."""

    def grant(self, blocks: Items[int]) -> Lease: ...
    def keep(self, lease: Lease) -> None: ...
    def pull(self, pull: Pull) -> None: ...
    def release(self, lease: Lease) -> None: ...
    def thread_progress(self) -> dict[str, int]: ...
    def close(self) -> None: ...


def ticket_problem(group: SequenceGroup, info: EngineInfo) -> str | None:
    """Why nothing in the request's ticket, not even its first tokens, can be trusted."""
    request, ticket = group.request, group.request.ticket
    assert ticket is not None
    if differences := info.layout.differences(ticket.layout):
        return f"the prefill worker differs from this one: {'; '.join(differences)}"
    if request.images and not group.images:
        return "the prefill worker had other images, or other --mm-processor-kwargs"
    blocks = -(-len(request.prompt) // info.layout.block_size)
    if (
        ticket.prompt_tokens != len(request.prompt)
        or len(ticket.first_tokens) != request.sampling.n
        or not all(0 <= first.token_id < info.vocab_size for first in ticket.first_tokens)
        or (ticket.lease is not None and len(ticket.lease.blocks) != blocks)
    ):
        return "the ticket was issued for another request"
    return None


class Handoff:
    """Runs on the engine's thread. Without a transport, every split request is recomputed."""

    def __init__(self, info: EngineInfo, scheduler: Scheduler, transport: Transport | None) -> None:
        self._layout = info.layout
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._transport = transport
        self._pulls: dict[Pull, Sequence] = {}
        self._unsettled: dict[Pull, bool] = {}  # whether it has timed out
        self._reports: list[TransferReport] = []
        self._causes = CauseLog(logger, _FALLBACK)

    @property
    def stuck_blocks(self) -> int:
        """Those that a read which timed out may still write to."""
        return sum(len(pull.targets) for pull, timed_out in self._unsettled.items() if timed_out)

    def issue_ticket(self, leader: Sequence, drawn: Items[SampledToken]) -> Ticket:
        lease = None
        if self._transport is not None:
            self._pool.lease(leader.blocks)
            lease = self._transport.grant(leader.blocks)
        first_tokens = tuple(FirstToken(each.token_id, each.logprobs) for each in drawn)
        group = leader.group
        images = tuple(each.image for each in group.images)
        return Ticket(
            self._layout, group.prompt_len, group.cached_tokens, first_tokens, lease, images=images
        )

    def start_pulls(self) -> None:
        """Pull what the sequences just admitted did not find in the prefix cache."""
        if len(self._pulls) == len(self._scheduler.transferring):
            return
        started = set(self._pulls.values())
        for sequence in self._scheduler.transferring:
            if sequence in started:
                continue
            lease, found = sequence.group.lease, sequence.stored_blocks
            assert lease is not None and self._transport is not None
            # The pull is a holder of its own, since a read can outlive its request.
            targets = self._pool.hold(sequence.blocks[found : len(lease.blocks)])
            pull = Pull(lease, lease.blocks[found:], tuple(targets))
            self._pulls[pull], self._unsettled[pull] = sequence, False
            self._transport.pull(pull)

    def handle(self, event: TransferEvent) -> SequenceGroup | None:
        """Return the group whose prompt has now arrived, if any."""
        if isinstance(event, PullEnded) and event.pull in self._unsettled:
            self._unsettled[event.pull] = True
        match event:
            case LeaseEnded():
                self._pool.release(event.blocks, leased=True)
                if event.expired:
                    logger.info("A lease expired: no decode worker renewed or released it")
            case PullSettled():
                del self._unsettled[event.pull]
                self._pool.release(event.pull.targets)
            case PullEnded() if sequence := self._pulls.pop(event.pull, None):
                if event.failure is None:
                    self._end_lease(
                        sequence.group, TransferReport("ok", event.num_bytes, event.seconds)
                    )
                    self._scheduler.transferred(sequence)
                    return sequence.group
                self._end_lease(sequence.group, None)
                self.report_recompute(event.failure)
                self._scheduler.requeue(sequence)
        return None

    def abandon(self, group: SequenceGroup) -> None:
        """A group ends. If its prompt has not arrived, prefill may have its blocks back at once."""
        if group.lease is not None:
            self._end_lease(group, TransferReport("cancelled"))
            self._pulls = {
                pull: each for pull, each in self._pulls.items() if each.group is not group
            }

    def break_deadlock(self, waiting: Items[SequenceGroup]) -> None:
        """After a change of role, the leases that fill the pool may be those of the jobs that wait
        for room in it, or in the pool of a worker that is stuck likewise. Renewals would never end.
        """
        for group in waiting:
            if group.lease is not None:
                self._end_lease(group, None)
                self.report_recompute("this worker's own leases leave no room for a pull")

    def report_recompute(self, cause: str) -> None:
        self._reports.append(TransferReport("recomputed"))
        self._causes.note(cause)

    def take_reports(self) -> tuple[TransferReport, ...]:
        reports, self._reports = tuple(self._reports), []
        return reports

    def _end_lease(self, group: SequenceGroup, report: TransferReport | None) -> None:
        assert group.lease is not None and self._transport is not None
        self._transport.release(group.lease)
        group.lease = None
        if report is not None:
            self._reports.append(report)
