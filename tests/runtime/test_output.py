import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys

import psutil
import pytest

from baton.runtime.logs import as_json_line
from baton.runtime.output import MAX_WAITING_BYTES, NonBlockingWriter
from tests.support.hosts import Unread
from tests.support.processes import wait_until
from tests.support.programs import program

LINES = 2 * MAX_WAITING_BYTES // 100
DROPPED = re.compile(r"Dropped (\d+) lines")

# It writes to the descriptor, as native code does.
SERVER = """
import os, pathlib, signal, sys
from baton.runtime.log_relay import relay_logs
relay_logs()
for n in range(int(sys.argv[1])):
    os.write(2, b"line %094d\\n" % n)
pathlib.Path(sys.argv[2]).touch()
if sys.argv[3:]:
    os.kill(os.getpid(), signal.SIGKILL)
signal.signal(signal.SIGTERM, lambda *_: (print("stopped"), sys.exit()))
signal.pause()
"""
SUPERVISOR = """
import sys
from baton.errors import BatonError
from baton.graph.supervisor.console import Console
from baton.runtime.lifecycle import exit_status
def run():
    console = Console([])
    for n in range(int(sys.argv[1])):
        console.log(f"line {n:086}")
    console.show("ready")
    open(sys.argv[2], "w").close()
    raise BatonError("the cause")
sys.exit(exit_status(run))
"""


def started(code, folder, lines, *more):
    (folder / "program.py").write_text(code)
    return Unread("program", lines, folder / "done", *more, env={"PYTHONPATH": folder})


def assert_all_counted(output):
    numbers = [int(number) for number in re.findall(r"line (\d+)\n", output)]
    dropped = sum(map(int, DROPPED.findall(output)))
    assert dropped and numbers == sorted(numbers)
    assert len(numbers) + dropped == LINES


@pytest.mark.slow
def test_a_server_does_not_wait_for_its_reader(tmp_path):
    with started(SERVER, tmp_path, LINES) as server:
        wait_until((tmp_path / "done").exists, "the last line")
        assert psutil.Process(server.process.pid).children() == []
        server.read_on("Dropped")
        server.process.terminate()
        assert_all_counted(server.read_on("stopped"))


def test_a_crash_loses_no_line(tmp_path):
    with started(SERVER, tmp_path, 2000, "crash") as server:
        assert server.process.wait(20) == -signal.SIGKILL
        assert len(server.read_on("1999\n").splitlines()) == 2000


def test_a_crash_of_a_containers_first_process_loses_no_line(tmp_path):
    alone = [program("unshare", "util-linux"), "--map-root-user", "--pid", "--kill-child"]
    if subprocess.run([*alone, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs a PID namespace")
    code = SERVER.replace("os.kill(os.getpid(), signal.SIGKILL)", "os._exit(9)")
    command = [*alone, sys.executable, "-c", code, "2000", tmp_path / "done", "crash"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as server:
        assert select.select([server.stderr], [], [], 60)[0]
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(0.5)  # the reader is behind, as a container's log may be
        assert len(server.communicate(timeout=60)[1].splitlines()) == 2000
    assert server.returncode == 9


@pytest.mark.slow
def test_a_supervisor_keeps_its_ready_line_and_its_error_for_a_slow_reader(tmp_path):
    patient = "import baton.runtime.output as output; output.FLUSH_SECONDS = 60" + SUPERVISOR
    with started(patient, tmp_path, LINES) as supervisor:
        wait_until((tmp_path / "done").exists, "the last line")
        output = supervisor.read_on("the cause\n")
    assert_all_counted(output)
    assert output.endswith("ready\nerror: the cause\n")


def test_a_command_ends_though_nobody_reads(tmp_path):
    hasty = "import baton.runtime.output as output; output.FLUSH_SECONDS = 0.1" + SUPERVISOR
    with started(hasty, tmp_path, 2000) as supervisor:
        assert supervisor.process.wait(20) == 1


def test_what_a_full_disk_refuses_is_counted(tmp_path):
    path = tmp_path / "log"
    with path.open("wb") as log, open("/dev/full", "wb") as full:  # noqa: PTH123
        descriptor = os.dup(full.fileno())
        output = NonBlockingWriter(descriptor, lambda text: f"{text}\n".encode())
        output.write(b"one\ntwo\n")
        output.write(b"three\n")
        assert output.flush()
        os.dup2(log.fileno(), descriptor)
        output.write(b"four\n")
        assert output.flush()
        os.close(descriptor)
    assert path.read_text() == "Dropped 3 lines of output that could not be written\nfour\n"


@pytest.mark.parametrize(
    ("line", "level"),
    [("ERROR it died", "ERROR"), ("WARNING it died", "WARN"), ("it died", "INFO")],
)
def test_a_supervisors_line_keeps_its_level_in_json(line, level):
    record = json.loads(as_json_line(line, "baton"))
    assert (record["level"], record["message"]) == (level, "it died")
