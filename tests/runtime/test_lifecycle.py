import subprocess
import sys

import pytest

from baton.runtime.lifecycle import in_thread

SCRIPT = """
import asyncio, sys
from baton.contract.background import start_thread
from baton.runtime.lifecycle import exit_status, stop_event, stop_on_failure
async def serve():
    stop = stop_event()
    start_thread("chore", lambda: 1 / 0, stop_on_failure("the chore"))
    await stop.wait()
    print("drained")
sys.exit(exit_status(lambda: asyncio.run(serve())))
"""


def test_a_vital_thread_that_fails_stops_its_command_in_order():
    ended = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60
    )
    assert (ended.returncode, ended.stdout) == (1, "drained\n")
    assert ended.stderr == "error: the chore failed: ZeroDivisionError: division by zero\n"


@pytest.mark.parametrize(
    ("step", "status", "error"),
    [
        ("stop_on_failure('watching')(KeyError(1))", 1, "error: watching failed: KeyError: 1\n"),
        ("sys.exit(7)", 7, ""),
    ],
)
def test_a_command_that_exits_on_sigterm_still_reports_a_failure(step, status, error):
    script = f"""
import signal, sys, time
from baton.runtime.lifecycle import exit_status, stop_on_failure
def run():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    {step}
    time.sleep(60)
sys.exit(exit_status(run))
"""
    command = [sys.executable, "-c", script]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (status, error)


async def test_a_call_that_ends_its_thread_still_answers():
    class Abandoned(BaseException):
        pass

    def call():
        raise Abandoned

    with pytest.raises(Abandoned):
        await in_thread(call)
