import json
import os
import subprocess
import sys

import pytest

from baton.graph.logs.entries import log_paths
from baton.graph.logs.reader import Cursor, read_page
from baton.graph.logs.sources import GraphLog
from baton.graph.logs.writer import LogWriter
from baton.graph.supervisor.resources import ResourceReserve, resource_shortage
from baton.runtime.state import StateDir
from tests.support.disks import filled, skip_unless_can_mount, small_disk
from tests.support.processes import environment

FILE_BYTES = 2000


def write(writer, *texts):
    for text in texts:
        writer.log(str(text), "decode-0")
    assert writer.flush()


def texts(log):
    return [entry.text for entry in log.read_on()]


@pytest.fixture
def state(tmp_path):
    return StateDir(tmp_path)


def test_the_files_are_bounded_and_keep_the_newest_lines(state):
    write(LogWriter(state, False, FILE_BYTES), *range(1000))
    sizes = [path.stat().st_size for path in (state.path / "logs").iterdir()]
    assert len(sizes) == 4 and max(sizes) <= FILE_BYTES
    kept = texts(GraphLog(state, pytest.fail))
    assert len(kept) > 60 and kept == [str(n) for n in range(1000 - len(kept), 1000)]


def test_a_reader_gets_each_line_once_across_rotations(state):
    writer, log, seen = LogWriter(state, False, FILE_BYTES), GraphLog(state, pytest.fail), []
    for start in range(0, 600, 40):
        write(writer, *range(start, start + 40))
        seen += texts(log)
    assert seen == [str(n) for n in range(600)]
    assert texts(log) == []


def test_a_reader_that_falls_behind_says_so(state):
    writer, warnings = LogWriter(state, False, FILE_BYTES), []
    log = GraphLog(state, warnings.append)
    write(writer, "first")
    assert texts(log) == ["first"]
    write(writer, *range(1000))
    assert texts(log)[-1] == "999"
    assert warnings == ["some lines were rotated away before they could be read"]


def test_a_large_log_comes_in_pages(state):
    write(LogWriter(state, False), *(lines := [f"{n:050000}" for n in range(50)]))
    assert len(read_page(state, Cursor()).entries) < 25
    assert texts(GraphLog(state, pytest.fail)) == lines


def test_a_line_that_was_cut_short_costs_no_other(state):
    write(LogWriter(state, False), "one")
    with log_paths(state)[0].open("a") as file:
        file.write('{"time": "20')
    log = GraphLog(state, pytest.fail)
    assert texts(log) == ["one"]
    write(LogWriter(state, False), "two")
    assert texts(log) == ["two"]


def test_a_file_that_is_deleted_is_begun_again(state):
    write(writer := LogWriter(state, False), "one")
    log_paths(state)[0].unlink()
    write(writer, "two")
    assert texts(GraphLog(state, pytest.fail)) == ["two"]


def test_the_log_leaves_a_small_disk_to_the_graph_and_counts_what_it_drops(state):
    skip_unless_can_mount()
    with small_disk(state.path, 8):
        writer, reserve = LogWriter(state, False), ResourceReserve(state)
        reserve.fill()
        write(writer, *["x" * 10_000] * 300)
        assert sum(path.stat().st_size for path in log_paths(state)) <= 2**19
        with filled(state.path):
            write(writer, "lost")
            reserve.release()
            write(writer, "lost too")
            assert resource_shortage(state) is None
        write(writer, "kept")
        dropped, kept = texts(GraphLog(state, pytest.fail))[-2:]
    assert dropped.startswith("Dropped 2 lines") and kept == "kept"


FROZEN = """
import pathlib, sys
import baton.runtime.output as output
from baton.graph.logs.writer import LogWriter
from baton.runtime.state import StateDir
output.FLUSH_SECONDS = 0.1
writer = LogWriter(StateDir(pathlib.Path(sys.argv[1])), False)
for _ in range(1000):
    writer.log("x" * 10_000)
"""


def test_a_disk_that_never_answers_holds_up_neither_a_line_nor_the_exit(state):
    (state.path / "logs").mkdir()
    os.mkfifo(log_paths(state)[0])  # opening it waits for a peer, and none comes
    command = [sys.executable, "-c", FROZEN, state.path]
    assert subprocess.run(command, env=environment(), timeout=60).returncode == 0


def test_json_lines_are_kept_as_the_console_had_them(state):
    write(LogWriter(state, True), '{"level": "WARN", "message": "m"}')
    (text,) = texts(GraphLog(state, pytest.fail))
    assert json.loads(text) == {"level": "WARN", "message": "m", "process": "decode-0"}
