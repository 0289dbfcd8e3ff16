"""Finds and ends the processes that the doctor has started."""

import contextlib
import time
from collections.abc import Iterable

import psutil

# Every descendant inherits it. MPI's daemons and ranks leave their parent's process group.
MARK_VARIABLE = "BATON_DOCTOR_RUN"

_KILL_SECONDS = 10
_POLL_SECONDS = 0.05


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def kill_marked(mark: str) -> None:
    """Return once they have gone, so that their GPU memory is free again."""
    deadline = time.monotonic() + _KILL_SECONDS
    while (left := _marked(mark)) and time.monotonic() < deadline:
        kill(left)
        time.sleep(_POLL_SECONDS)


def _marked(mark: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):  # it has ended, or is another user's
            if process.environ().get(MARK_VARIABLE) == mark:
                found.append(process)
    return found
