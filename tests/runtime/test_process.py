import os
import signal

from baton.runtime.process import LineSplitter, Process
from tests.support.processes import Running, wait_until_gone

SUPERVISOR = """
import asyncio, os
from baton.runtime.process import Process
async def run():
    program = ("sh", "-c", "echo started; exec sleep 60")
    await Process.start(program, os.environ, lambda line: print(line, flush=True))
    await asyncio.Event().wait()
asyncio.run(run())
"""


async def run(*program):
    lines = []
    process = await Process.start(program, os.environ, lines.append)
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


async def test_an_error_is_the_cause_even_if_a_routine_line_runs_into_it():
    line = "error: the engine died WARN runtime-config watch closed"
    cause, _ = await run("sh", "-c", f"echo '{line}'; echo later; exit 1")
    assert cause.startswith("exited with status 1: the engine died")


def test_output_may_be_cut_anywhere():
    splitter, data = LineSplitter(), "één\r\n\ntwo\nno end".encode()
    lines = [line for byte in data for line in splitter.feed(bytes([byte]))]
    assert lines + splitter.feed(b"") == ["één", "two", "no end"]


def test_a_progress_bar_does_not_flood_the_log():
    bar = "".join(f"\rLoading: {percent}%|##|" for percent in [*range(101), 100])
    lines = LineSplitter().feed(f"{bar}\nloaded\n".encode())
    assert lines == ["Loading: 0%|##|", "Loading: 100%|##|", "loaded"]


def test_a_line_of_the_log_is_never_taken_for_a_progress_bar():
    lines = ['10:00:00 INFO Refused: request_id="5%|"', '{"time":"", "x_request_id":"5%|"}'] * 2
    assert LineSplitter().feed("\n".join([*lines, ""]).encode()) == lines


def test_output_with_no_line_end_is_not_kept_for_ever():
    assert LineSplitter().feed(b"x" * 100_000) == ["x" * 100_000]
