"""The KV transfer of all of an engine's ranks, as rank 0 directs it."""

import dataclasses
from collections.abc import Sequence

import msgspec

from baton.contract import Lease, RankPool, StartError
from baton.engines.builtin.ranks import messages
from baton.engines.builtin.ranks.followers import Followers
from baton.transfer.agent import TransferAgent
from baton.transfer.block_parts import HeadLayout
from baton.transfer.events import Pull
from baton.transfer.joint_pulls import JointPulls


class RankTransport:
    """A `Transport`. Rank 0 keeps the leases, whose words every rank serves from shared memory.

    An engine of one rank needs it too, since its peer may have several.
    """

    def __init__(
        self,
        agent: TransferAgent,
        pulls: JointPulls,
        layout: HeadLayout,
        followers: Followers | None,
        others: Sequence[messages.Ready],
    ) -> None:
        self.agent = agent
        self._pulls = pulls
        self._layout = layout
        self._followers = followers
        self._others = [(each.peer, each.words_address) for each in others if each.peer]
        if len(self._others) < len(others):
            raise StartError("NIXL started on some ranks and not on others; the log has the cause")
        self._size = 1 + len(others)
        if followers is not None:
            followers.on_pull_event = pulls.handle

    def grant(self, blocks: list[int]) -> Lease:
        lease = self.agent.grant(blocks)
        for rank in range(1, self._size):
            self._send(rank, messages.ExpectReads())
        offset = lease.word_address - self.agent.words_address
        pools = tuple(RankPool(peer, address + offset) for peer, address in self._others)
        return msgspec.structs.replace(lease, other_ranks=pools)

    def pull(self, pull: Pull) -> None:
        size = self._size
        parts = [(rank, p) for rank in range(size) for p in self._layout.parts(pull, rank, size)]
        for (rank, part), number in zip(parts, self._pulls.open(pull, len(parts)), strict=True):
            numbered = dataclasses.replace(part, number=number)
            if rank == 0:
                self.agent.pull(numbered)
            else:
                self._send(rank, messages.StartPull(numbered))

    def keep(self, lease: Lease) -> None:
        self.agent.keep(lease)

    def release(self, lease: Lease) -> None:
        self.agent.release(lease)

    def thread_progress(self) -> dict[str, int]:
        others = {} if self._followers is None else self._followers.thread_progress()
        return self.agent.thread_progress() | others

    def close(self) -> None:
        self.agent.close()

    def _send(self, rank: int, command: messages.Command) -> None:
        assert self._followers is not None
        self._followers.send(rank, command)
