"""Ways in which an installation or an engine is broken, for the tests of `baton doctor`.

FAKE_TRTLLM_FAULTS names a file that lists the faults in force. It is read at each use, so that a
test can break an engine that already runs.
"""

import functools
import os
import subprocess
import threading
import time
from pathlib import Path

from ..executor.utils import RequestError
from ..llmapi import LLM
from .executor import Executor
from .transceiver import Transceiver

_FAULTS = []


def apply():
    if not os.environ.get("FAKE_TRTLLM_FAULTS"):
        return
    if _in_force("missing-library"):
        raise ImportError("libmpi.so.40: cannot open shared object file")
    for name, owner, method, faulty in _FAULTS:
        setattr(owner, method, _switched(name, getattr(owner, method), faulty))


def _in_force(name):
    return name in Path(os.environ["FAKE_TRTLLM_FAULTS"]).read_text().split()


def _switched(name, sound, faulty):
    @functools.wraps(sound)
    def method(*args, **kwargs):
        return faulty(sound, *args, **kwargs) if _in_force(name) else sound(*args, **kwargs)

    return method


def _fault(name, owner, method):
    """The function takes the sound method, and then that method's arguments."""

    def register(faulty):
        _FAULTS.append((name, owner, method, faulty))
        return faulty

    return register


@_fault("no-ranks", LLM, "__init__")
def _fail_to_spawn(sound, llm, model, **kwargs):
    raise RuntimeError("MPI_ERR_SPAWN: could not spawn processes")


@_fault("stuck-ranks", LLM, "__init__")
def _spawn_and_hang(sound, llm, model, **kwargs):
    """Like an MPI daemon, the rank leaves its parent's session."""
    rank = subprocess.Popen(["sleep", "120"], start_new_session=True)
    Path(os.environ["FAKE_TRTLLM_FAULTS"]).with_name("rank.pid").write_text(str(rank.pid))
    threading.Event().wait()


@_fault("no-second-rank", LLM, "__init__")
def _fail_to_connect_ranks(sound, llm, model, **kwargs):
    sound(llm, model, **kwargs)
    if llm.args.tensor_parallel_size * llm.args.pipeline_parallel_size > 1:
        raise RuntimeError("NCCL error: unhandled system error")


@_fault("no-transceiver", Transceiver, "__init__")
def _fail_to_load_nixl(sound, *args, **kwargs):
    raise RuntimeError("Failed to create NIXL backend: UCX")


@_fault("failed-prompts", Executor, "_admit")
def _fail_prompt(sound, executor, sequence):
    raise RequestError("no kernel image is available for execution on the device")


@_fault("stuck-prompts", Executor, "_admit")
def _never_schedule_whole_requests(sound, executor, sequence):
    """A warm-up's short prompt still passes, so that a worker can start."""
    if sequence.kind == "context_only" or len(sequence.prompt) < 100:
        sound(executor, sequence)


@_fault("failed-pulls", Transceiver, "receive")
def _fail_after_reading(sound, transceiver, sequence):
    if sound(transceiver, sequence) is not None:
        raise RequestError("NIXL_ERR_REMOTE_DISCONNECT")


@_fault("wrong-cache", Transceiver, "receive")
def _receive_other_bytes(sound, transceiver, sequence):
    cache = sound(transceiver, sequence)
    return cache and cache[::-1]


@_fault("early-expiry", Transceiver, "deadline")
def _ignore_the_timeout(sound, transceiver):
    return time.monotonic() + 0.2


@_fault("no-events", LLM, "get_kv_cache_events")
@_fault("no-statistics", LLM, "get_stats")
def _lose_reports(sound, llm, *args, **kwargs):
    sound(llm, *args, **kwargs)
    return []


@_fault("no-abort", Executor, "abort")
def _run_on(sound, executor, handle):
    pass
