"""`python -S die_with_parent.py PARENT COMMAND...`: exec a command that dies with its parent.

The parent has threads, so it cannot safely run Python between its fork and its exec. This file
imports nothing of Baton's, to start quickly.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def launcher() -> tuple[str, ...]:
    """The words to put before a command that is to die with this process."""
    return sys.executable, "-P", "-S", __file__, str(os.getpid())


def _exec(parent: int, command: list[str]) -> None:
    # The kernel sends the signal even if the parent gets SIGKILL.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit(1)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and others must not
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"error: cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    _exec(int(sys.argv[1]), sys.argv[2:])
