"""Keeps a server that was started by hand from waiting for the reader of its log.

Dynamo and the engines write to the descriptors themselves, so those are pointed at a process that
always reads. A thread would not do: native code can log while it holds the interpreter's lock, and
a crash would take the last lines with it.
"""

import atexit
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence

from baton.contract.background import start_thread
from baton.contract.log_format import json_line, logs_json
from baton.runtime.dynamo_log import DynamoLogEditor
from baton.runtime.logs import is_verbose
from baton.runtime.members import RECORD_VARIABLE
from baton.runtime.output import FLUSH_SECONDS, NonBlockingWriter

_START_SECONDS = 60
_READ_BYTES = 2**16


def relay_logs(is_behind_gateway: bool = False) -> bool:
    """Call this once logging is configured, and before the process makes its record.

    Return whether Dynamo's lines will pass through a `DynamoLogEditor`.
    """
    is_edited = not is_verbose(os.environ)
    if os.environ.get(RECORD_VARIABLE):  # a supervisor always reads
        return is_edited
    if os.getpid() == 1:  # a container ends with this process, and the relay with its last lines
        return False
    descriptors = [stream.fileno() for stream in (sys.__stdout__, sys.__stderr__) if stream]
    if len(descriptors) == 2 and os.path.sameopenfile(*descriptors):
        _start_relay(descriptors, is_behind_gateway)  # one, to keep the lines in order
    else:
        for descriptor in descriptors:
            _start_relay([descriptor], is_behind_gateway)
    return is_edited


def _start_relay(descriptors: Sequence[int], is_behind_gateway: bool) -> None:
    original = os.dup(descriptors[0])
    starter = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(int(logs_json())), str(int(is_behind_gateway))],
        stdin=subprocess.PIPE,
        stdout=original,
        stderr=subprocess.PIPE,  # it closes when the relay ends
        start_new_session=True,
    )
    assert starter.stdin is not None
    starter.wait(_START_SECONDS)
    with starter.stdin as pipe:
        _redirect(descriptors, pipe.fileno())

    def watch() -> None:
        assert starter.stderr is not None
        with starter.stderr as errors:
            errors.read()
        _redirect(descriptors, original)  # a log that can block is better than none

    def finish() -> None:
        with contextlib.suppress(OSError):
            print(end="", flush=True)
        _redirect(descriptors, os.open(os.devnull, os.O_WRONLY))
        watcher.join(FLUSH_SECONDS)

    watcher = start_thread("log-relay", watch, lambda _: _redirect(descriptors, original))
    atexit.register(finish)


def _redirect(descriptors: Sequence[int], target: int) -> None:
    for descriptor in descriptors:
        os.dup2(target, descriptor)


def _relay(as_json: bool, is_behind_gateway: bool) -> None:
    """Runs until every process that writes to it has ended."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the server still logs as it stops
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # a worker assumes that its children are its engine's, and may kill them
        os._exit(0)

    def format_notice(text: str) -> bytes:
        return f"{json_line('WARN', text) if as_json else text}\n".encode()

    output = NonBlockingWriter(sys.stdout.fileno(), format_notice)
    editor = None if is_verbose(os.environ) else DynamoLogEditor(as_json, is_behind_gateway)
    for piece in _pieces():
        output.write(_edited(piece, editor) if editor else piece)


def _edited(piece: bytes, editor: DynamoLogEditor) -> bytes:
    *lines, rest = piece.decode(errors="surrogateescape").split("\n")
    kept = [edited for line in lines if (edited := editor.edit(line)) is not None]
    return "\n".join([*kept, rest]).encode(errors="surrogateescape")


def _pieces() -> Iterator[bytes]:
    """Whole lines, so that a gap splits none. A progress bar's line ends with a return."""
    rest = b""
    while data := os.read(sys.stdin.fileno(), _READ_BYTES):
        rest += data
        end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        if not end and len(rest) > _READ_BYTES:
            end = len(rest)
        if end:
            yield rest[:end]
            rest = rest[end:]
    yield rest


if __name__ == "__main__":
    _relay(as_json=sys.argv[1] == "1", is_behind_gateway=sys.argv[2] == "1")
