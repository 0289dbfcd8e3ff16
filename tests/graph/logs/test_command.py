import re
import signal
import sys
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from baton.cli.main import main
from baton.graph.logs.entries import Entry
from baton.graph.logs.request_trail import RequestTrail
from baton.graph.logs.writer import LogWriter, write_groups
from baton.runtime.lifecycle import STOP_SIGNALS
from baton.runtime.state import StateDir
from tests.support.processes import Running

FIRST, SECOND, OTHER = (f"{digit * 8}-0000-4000-8000-000000000000" for digit in "abc")
LAUNCHES = [
    ("frontend", "", "frontend"),
    ("frontend-gateway", "open-gateway", "open-gateway"),
    ("small-0", "small", "decode"),
    ("small-model-0", "small-model", "prefill"),
    ("quiet-0", "quiet", "decode"),
]
LINES = [
    ("baton@head", "Starting"),
    ("small-model-0", f"10:00:00 INFO Request {FIRST} ended"),
    ("small-0", f"10:00:00 ERROR Request {FIRST}.3 failed"),
    ("small-model-0", "10:00:00 INFO unrelated"),
    ("small-0", "  Traceback"),
    ("small-0", f"10:00:00 INFO Request {OTHER} ended"),
    ("frontend", f'10:00:00 ERROR A request failed: request_id={FIRST} x_request_id="my id"'),
    ("frontend", f'10:00:01 INFO request received request_id={SECOND} x_request_id="my id"'),
    ("small-1", f"10:00:01 INFO Request {SECOND} ended"),
    ("frontend-gateway", f'10:00:02 INFO Refused: reason="x request_id={FIRST}" request_id=my'),
]


@pytest.fixture
def writer(tmp_path):
    writer = LogWriter(StateDir(tmp_path), False, 2000)
    launches = [
        SimpleNamespace(name=name, group=group, role=role) for name, group, role in LAUNCHES
    ]
    write_groups(StateDir(tmp_path), launches)
    for name, text in LINES:
        writer.log(text, name)
    assert writer.flush()
    return writer


@pytest.fixture
def logs(tmp_path, writer, monkeypatch, capsys):
    """The numbers in LINES of the lines that it prints, or else its error."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["baton", "logs", f"--state-dir={tmp_path}", *words])
        status, (out, err) = main(), capsys.readouterr()
        bare = [(name, re.sub(r"^10:\S+ ", "", text)) for name, text in LINES]
        rows = re.findall(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} (\S+) +\| (.*)$", out, re.M)
        assert len(rows) == out.count("\n")
        return err if status else [bare.index(row) for row in rows]

    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ((), list(range(10))),
        (("-n", "2"), [8, 9]),
        (("-n", "0"), []),
        (("-n", "11"), list(range(10))),
        (("small-0",), [2, 4, 5]),
        (("small",), [2, 4, 5, 8]),
        (("prefill",), [1, 3]),
        (("decode", "--tail=1"), [8]),
        (("frontend",), [6, 7, 9]),
        (("baton",), [0]),
        (("quiet-0",), []),
        (("--request", "my id"), [1, 2, 4, 6, 7, 8]),
        (("--request", f"chatcmpl-{SECOND}"), [1, 2, 4, 6, 7, 8]),
        (("prefill", "--request", "my id"), [1]),
        (("--request", "my"), [9]),
    ],
)
def test_what_is_printed(logs, words, expected):
    assert logs(*words) == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (("smal",), "no process, group or role 'smal'; there are: baton, baton@head, decode, "),
        (("--request=nope",), "a served request is logged only under --log-requests"),
        (("--request= ",), "expected an id"),
        (("--tail=-1",), "expected 0 or more lines"),
        (("--state-dir=/no/such/folder",), "there is no log in /no/such/folder"),
    ],
)
def test_bad_input_is_named(logs, words, expected):
    assert expected in logs(*words)


def test_a_traceback_that_comes_after_a_poll_stays_with_its_request():
    failure, traceback = (Entry(datetime.now(UTC), *LINES[n]) for n in (2, 4))
    trail = RequestTrail(FIRST)
    assert trail.select([failure]) + trail.select([traceback]) == [failure, traceback]


def test_following_a_request_outlasts_a_rotation_and_looks_back(tmp_path, writer):
    with Running("baton", "logs", "-f", "--request=my", "--state-dir", tmp_path) as command:
        command.wait_for_output("Refused")
        for _ in range(30):
            writer.log("filler", "small-0")
        writer.log(f"request completed request_id={OTHER} x_request_id=my", "frontend")
        command.wait_for_output("request completed")
        assert command.stop(signal.SIGINT) == 0
    assert (tmp_path / "logs" / "graph.log.1").exists()
    names = [line.split()[2] for line in command.output.splitlines()]
    assert names == ["frontend-gateway", "small-0", "frontend"]
