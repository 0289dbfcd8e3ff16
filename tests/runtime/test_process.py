import os
import signal

from baton.graph.plan.launch_plan import Launch
from baton.runtime.process import Process
from tests.support.processes import Running, wait_until_gone

SUPERVISOR = """
import asyncio, os
from baton.graph.plan.launch_plan import Launch
from baton.runtime.process import Process
async def run():
    launch = Launch("it", "decode", "", (), {}, "never", 0)
    program = ("sh", "-c", "echo started; exec sleep 60")
    await Process.start(launch, os.environ, lambda line: print(line, flush=True), program)
    await asyncio.Event().wait()
asyncio.run(run())
"""


async def run(*program):
    lines, launch = [], Launch("it", "decode", "", (), {}, "never", 0)
    process = await Process.start(launch, os.environ, lines.append, program)
    return await process.cause(), lines


def test_a_child_dies_with_a_supervisor_that_is_killed(tmp_path):
    (tmp_path / "supervisor.py").write_text(SUPERVISOR)
    with Running("supervisor", env={"PYTHONPATH": tmp_path}) as supervisor:
        supervisor.wait_for_output("started")
        _, child = supervisor.family()
        supervisor.process.kill()
        wait_until_gone([child])


async def test_a_program_does_not_inherit_what_python_ignores():
    _, (line,) = await run("grep", "SigIgn", "/proc/self/status")
    assert not int(line.split()[1], 16) & 1 << (signal.SIGPIPE - 1)


async def test_a_program_that_cannot_be_run_is_named(tmp_path):
    (path := tmp_path / "text").touch()
    cause, _ = await run(str(path))
    assert cause == f"exited with status 1: cannot run {path}: Permission denied"
