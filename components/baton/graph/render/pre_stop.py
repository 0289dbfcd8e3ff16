"""The preStop hook of every pod of a worker that spans pods.

Kubernetes signals only a container's first process. Dynamo's operator makes that a shell around
`mpirun` or `sshd`, which either ignores the signal or takes the ranks down with it. The signal
waits for this hook, which asks the pod's worker, if it has one, to drain, and returns when the
pod's ranks have ended. The pod's grace period bounds the wait.
"""

import contextlib
import os
import signal
import time

import psutil

from baton.runtime.members import live_members
from baton.runtime.state import StateDir

_POLL_SECONDS = 0.2
_RANK_VARIABLE = "OMPI_COMM_WORLD_RANK"


def main() -> None:
    state_dir, signalled = StateDir.of_process(None), set[int]()
    # A worker that is still starting has no record yet, so each round looks again.
    while (workers := _workers(state_dir)) or _has_ranks():
        for pid in workers - signalled:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        signalled |= workers
        time.sleep(_POLL_SECONDS)


def _workers(state_dir: StateDir) -> set[int]:
    return {member.pid for member in live_members(state_dir) if member.is_worker and member.pid}


def _has_ranks() -> bool:
    environs = (process.info["environ"] for process in psutil.process_iter(["environ"]))
    return any(_RANK_VARIABLE in (environ or ()) for environ in environs)


if __name__ == "__main__":
    main()
