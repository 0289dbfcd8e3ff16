"""What an engine asks of the transfer thread, and what it hears back."""

from dataclasses import dataclass

from baton.contract import Lease


@dataclass(frozen=True, eq=False)
class Pull:
    """Copy the leased blocks `sources` into the local blocks `targets`."""

    lease: Lease
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    source: str = "prefill"  # the role of the lease's issuer, for messages


@dataclass(frozen=True)
class PullEnded:
    """The result of a pull. Without a failure, the targets hold the leased prompt."""

    pull: Pull
    failure: str | None
    num_bytes: int
    seconds: float


@dataclass(frozen=True)
class PullSettled:
    """Nothing writes to the targets any more. After a timeout or an error, it can come last."""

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
