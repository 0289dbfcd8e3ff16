"""The SDK's checks of memory, disk, network and GPUs, run before the model takes its share.

The SDK would run them as it starts taking jobs, and end a healthy worker whose model has filled
its disk or its GPU.
"""

import asyncio
import os
import subprocess
import sys

from baton.errors import BatonError

_SKIPPED = {"RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true", "RUNPOD_SKIP_GPU_CHECK": "true"}
_CHECK_SECONDS = 600


def check_fitness() -> None:
    """They run in a child, since they exit hard and would keep a CUDA context on every GPU."""
    if all(os.environ.get(name) == value for name, value in _SKIPPED.items()):
        return
    command = [sys.executable, "-P", "-m", __name__]
    try:
        child = subprocess.run(command, stdin=subprocess.DEVNULL, timeout=_CHECK_SECONDS)
    except subprocess.TimeoutExpired:
        raise BatonError(f"RunPod's fitness checks did not end in {_CHECK_SECONDS} s") from None
    if child.returncode:
        raise BatonError(
            "this machine failed RunPod's fitness checks, as the lines above say; "
            "docs/reference/clusters.md lists the variables that change their limits"
        )
    os.environ.update(_SKIPPED)


if __name__ == "__main__":
    from runpod.serverless.modules.rp_fitness import run_fitness_checks

    asyncio.run(run_fitness_checks())
