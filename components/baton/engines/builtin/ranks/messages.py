"""What rank 0 and another rank tell each other, beside their collectives."""

import threading
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from baton.contract import Peer
from baton.engines.builtin.core import BlockCopy, SchedulerOutput
from baton.engines.builtin.options import BuiltinOptions
from baton.transfer.events import Pull, PullEnded, PullSettled

HEARTBEAT_SECONDS = 0.25


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Start(_Message, frozen=True):
    options: BuiltinOptions  # with that rank's device
    rank: int
    store_descriptor: int  # of the file through which the ranks meet
    words_descriptor: int  # of the memory in which all ranks have the lease words
    num_threads: int
    logs_json: bool


class StartPull(_Message, frozen=True):
    pull: Pull


class ExpectReads(_Message, frozen=True):
    """A lease has been granted."""


class StartCopy(_Message, frozen=True):
    number: int
    copy: BlockCopy


class Step(_Message, frozen=True):
    """It has a connection of its own, so that no other thread stands between it and its launch."""

    step: SchedulerOutput
    num_image_rows: int


class Update(_Message, frozen=True):
    """New weights. It takes the steps' connection, so that it keeps its place among them."""

    folder: str


class Ready(_Message, frozen=True):
    peer: Peer | None  # None if it has no NIXL agent
    words_address: int


class Heartbeat(_Message, frozen=True):
    threads: dict[str, int]


class PartEnded(_Message, frozen=True):
    event: PullEnded


class PartSettled(_Message, frozen=True):
    event: PullSettled


class CopyEnded(_Message, frozen=True):
    number: int


class Failed(_Message, frozen=True):
    cause: str


Command = Start | StartPull | ExpectReads | StartCopy
Report = Ready | Heartbeat | PartEnded | PartSettled | CopyEnded | Failed


def send_step(
    connections: Iterable[Connection], step: SchedulerOutput, num_image_rows: int
) -> None:
    encoded = msgspec.msgpack.encode(Step(step, num_image_rows))
    for connection in connections:
        connection.send_bytes(encoded)


class Channel:
    """Any thread may send, and one receives."""

    def __init__(self, connection: Connection, received_type: Any) -> None:
        self.connection = connection
        self._decoder = msgspec.msgpack.Decoder(received_type)
        self._lock = threading.Lock()

    def send(self, message: Command | Report) -> None:
        encoded = msgspec.msgpack.encode(message)
        with self._lock:
            self.connection.send_bytes(encoded)

    def receive(self) -> Any:
        """Raise `EOFError` or `OSError` if the other side has ended."""
        return self._decoder.decode(self.connection.recv_bytes())
