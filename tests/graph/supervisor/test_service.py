import asyncio
import os

import psutil
import pytest

from baton.errors import BatonError
from baton.graph.plan.launch import Launch
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.service import STABLE_SECONDS, Backoff, Service
from baton.runtime.output import flush_outputs
from baton.runtime.state import StateDir


def service_running(code, tmp_path, restart="on-failure"):
    (tmp_path / "program.py").write_text(code)
    launch = Launch("it", "decode", "program", (), {"PYTHONPATH": str(tmp_path)}, restart, 0)
    service = Service(launch, os.environ, StateDir(tmp_path), Console(["it"]), lambda: None)
    service.may_restart = True
    return service


def test_back_off_doubles_and_a_stable_run_resets_it():
    backoff = Backoff()
    assert [backoff.after_failure(0) for _ in range(6)] == [0.5, 1, 2, 4, 8, None]
    assert backoff.after_failure(STABLE_SECONDS) == 0.5


async def test_a_crash_loop_ends_with_the_last_error(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("baton.graph.supervisor.service.MAX_RESTARTS", 1)
    service = service_running("print('error: no luck\\nbye'); exit(3)", tmp_path)
    assert await asyncio.wait_for(service.ended(), 30) == "it exited with status 3: no luck"
    assert (service.state, service.member.pid) == ("failed", None)
    flush_outputs()
    assert capfd.readouterr().out.count("it    | bye") == 2


@pytest.mark.parametrize(
    ("status", "restart", "state"), [(0, "on-failure", "stopped"), (1, "never", "failed")]
)
async def test_what_is_not_restarted(tmp_path, capfd, status, restart, state):
    service = service_running(f"print('ran'); exit({status})", tmp_path, restart)
    await asyncio.wait_for(service.ended(), 30)
    assert service.state == state
    flush_outputs()
    assert capfd.readouterr().out.count("| ran") == 1


async def test_a_process_that_ignores_sigterm_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr("baton.graph.supervisor.service._EXIT_SECONDS", 0.1)
    deaf = tmp_path / "deaf"
    code = f"import signal; signal.signal(15, signal.SIG_IGN); open({str(deaf)!r}, 'w')"
    service = service_running(f"{code}; signal.pause()", tmp_path)
    async with asyncio.timeout(30):
        while not deaf.exists():
            await asyncio.sleep(0.01)
        await service.stop()
    assert "killed by signal 9" in await service.ended()


async def test_a_worker_behind_a_launcher_is_found_and_drained(tmp_path):
    """Like `mpirun`, this shell would not pass SIGTERM on."""
    (tmp_path / "program.py").write_text(
        "import pathlib, signal\n"
        "from baton.runtime.members import Membership\n"
        "from baton.runtime.state import StateDir\n"
        "signal.signal(15, lambda *_: exit(0))\n"
        f"Membership(StateDir(pathlib.Path({str(tmp_path)!r})), 'prefill').update(state='ready')\n"
        "signal.pause()"
    )
    env, wrapper = {"PYTHONPATH": str(tmp_path)}, ("sh", "-c", '"$@"; exit', "sh")
    launch = Launch("it", "decode", "program", (), env, "never", 10, wrapper=wrapper)
    service = Service(launch, os.environ, StateDir(tmp_path), Console(["it"]), lambda: None)
    await asyncio.wait_for(service.until_ready(), 30)
    assert psutil.Process(service.member.pid).parent().name() == "sh"
    await service.stop()
    assert (await service.ended(), service.role) == ("it exited with status 0", "prefill")


async def test_a_launcher_that_is_not_installed_is_named(tmp_path):
    launch = Launch("it", "decode", "program", (), {}, "never", 0, wrapper=("no-mpirun",))
    service = Service(launch, os.environ, StateDir(tmp_path), Console(["it"]), lambda: None)
    with pytest.raises(BatonError, match="it: cannot run no-mpirun: No such file"):
        await service.until_ready()
