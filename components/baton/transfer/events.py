"""What an engine asks of the transfer thread, and what it hears back."""

from dataclasses import dataclass

from baton.contract import Lease
from baton.runtime.ucx import Transport


@dataclass(frozen=True)
class BlockPart:
    """The bytes that are copied of each block, where the two sides' blocks hold other heads."""

    remote_block_bytes: int
    remote_offset: int
    local_offset: int
    num_bytes: int


@dataclass(frozen=True, eq=False)
class Pull:
    """Copy some of a lease's blocks into this engine's pool."""

    lease: Lease
    remote_blocks: tuple[int, ...]
    local_blocks: tuple[int, ...]
    peer_role: str = "prefill"  # of the worker that granted the lease, for messages
    part: BlockPart | None = None  # None is whole blocks
    number: int = 0  # by which a joint pull knows its part, even from another process


@dataclass(frozen=True)
class PullEnded:
    """The result of a pull. Without a failure, its local blocks hold the leased prompt."""

    pull: Pull
    failure: str | None
    num_bytes: int
    seconds: float
    transport: Transport | None = None  # None if UCX did not name it


@dataclass(frozen=True)
class PullSettled:
    """Nothing writes to its local blocks any more. After a failure, it may follow `PullEnded`."""

    pull: Pull


@dataclass(frozen=True)
class LeaseEnded:
    """A lease granted here was released or has expired, and its word is cleared."""

    blocks: tuple[int, ...]
    expired: bool


@dataclass(frozen=True)
class TransferCrashed:
    error: BaseException
    thread: str = "transfer"


TransferEvent = PullEnded | PullSettled | LeaseEnded
