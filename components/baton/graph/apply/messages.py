"""What the command, the leading node and the other nodes tell each other during an apply."""

import hmac

import msgspec

from baton.runtime.members import WORKER_ROLES


class Revision(msgspec.Struct, frozen=True):
    """A graph as the command read it."""

    text: str
    path: str  # relative paths in the graph begin beside it
    model: str | None = None  # `--model`
    secrets: dict[str, str] = {}  # only for a graph without nodes, whose control port is loopback
    secret_digests: dict[str, str] = {}  # for the others, whose nodes compare them with their own
    folder: str = ""  # the command's working directory, for a graph without nodes


class ApplyRequest(msgspec.Struct, frozen=True):
    id: str
    revision: Revision
    dry_run: bool = False


class Replica(msgspec.Struct, frozen=True):
    """One process, running or planned, as its own node sees it."""

    name: str
    role: str  # the one that it has now
    group: str
    node: str
    traits: dict[str, str] = {}  # a process with other traits must be replaced
    model: str = ""
    endpoint: str = ""
    suffix: str = ""
    is_serving: bool = True
    has_ended: bool = False  # and will not be restarted
    serves_alone: bool = True  # as a decode worker with no prefill worker
    machines: tuple[str, ...] = ()  # the addresses of the nodes that it spans
    gpus: tuple[str, ...] = ()  # on each of them
    gpu_share: float = 1.0
    gpu_choices: tuple[str, ...] = ()  # empty if its settings name its GPUs
    claims: dict[str, float] = {}  # its part of what else is scarce: fixed ports, and host memory

    @property
    def slot(self) -> str:
        return slot_of(self.name)

    @property
    def namespace(self) -> str:
        return self.endpoint.partition(".")[0]

    @property
    def is_worker(self) -> bool:
        return self.role in WORKER_ROLES


class Survey(msgspec.Struct, frozen=True):
    """One node's processes as they are, and as the file would have them."""

    running: list[Replica]
    wanted: list[Replica]
    suffixes: dict[str, str]
    nodes: list[str]  # that the file gives a process
    in_place: list[str]  # the changes that need no new process, in words


class Applied(msgspec.Struct, frozen=True):
    """What a node that joins must know of the applies before it."""

    digest: str  # of the graph
    number: int = 0
    suffixes: dict[str, str] = {}
    names: dict[str, str] = {}  # of the workers that are not named after their slots
    is_unfinished: bool = False  # the processes may be of two revisions


def slot_of(name: str) -> str:
    """`decode-0.2` took the place of `decode-0` in the second apply. No group's name has a dot."""
    return name.partition(".")[0]


def secret_digest(token: str, value: str) -> str:
    return hmac.new(token.encode(), value.encode(errors="surrogateescape"), "sha256").hexdigest()
