"""The program that reads the tokenizer once, and forks a process for each socket that it is sent.

A forked process follows one request's guide at a time. See `guide_process` for the other end.
"""

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil

from baton.contract import Guide
from baton.contract.background import start_thread
from baton.engines.builtin.guides.grammar import Grammar, GrammarCompiler, GuideError
from baton.engines.builtin.guides.guide_process import MaskReply, MaskRequest

# llguidance recurses along a guide's references, and the usual 8 MiB end in a segmentation fault.
_STACK_BYTES = 2**29
# A guide has this much processor time at the engine's priority, and each token earns some back.
# After that it gets a tenth of a busy core. That would slow an ordinary guide on a busy host.
_CREDIT_SECONDS = 0.1
_CREDIT_SECONDS_PER_TOKEN = 0.01
_COSTLY_NICENESS = 10
_REUSABLE_GROWTH_KIB = 2**15


class _Choices:
    """Where each choice of one request is in its guide."""

    def __init__(self, compiler: GrammarCompiler, guide: Guide) -> None:
        self._start = compiler.compile(guide)
        self._choices: dict[int, tuple[Grammar, list[int]]] = {}

    def masks_after(self, request: MaskRequest) -> list[list[bytes]]:
        by_output: dict[tuple[int, ...], list[bytes]] = {}  # choices often agree; at first all do
        masks = []
        for choice, token_ids in request.new_tokens.items():
            if choice not in self._choices:
                self._choices[choice] = self._start.copy(), []
            grammar, output = self._choices[choice]
            output += token_ids
            draft = request.drafts.get(choice, [])
            if (key := (len(output), *output, *draft)) not in by_output:
                by_output[key] = _masks(grammar, output, draft)
            masks.append(by_output[key])
        return masks


def _masks(grammar: Grammar, output: list[int], draft: list[int]) -> list[bytes]:
    """It follows the draft while the guide allows that, and while the guide is cheap."""
    allowed = [grammar.allowed_after(output)]
    with contextlib.suppress(GuideError):  # the answer may not go that way
        for index, token_id in enumerate(draft):
            if not allowed[-1][token_id] or _credit() < _CREDIT_SECONDS / 2:
                break
            grammar = grammar if index else grammar.copy()
            allowed.append(grammar.allowed_after(output + draft[: index + 1]))
    return [np.packbits(each).tobytes() for each in allowed]


def main(control: socket.socket, compiler: GrammarCompiler, memory_bytes: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the children
    threading.stack_size(_STACK_BYTES)
    gc.freeze()  # or a child's collector would copy every page that it shares
    try:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            # If the system refuses a process, the closed connection tells that one request.
            with Connection(descriptors[0]) as connection, contextlib.suppress(OSError):
                if os.fork() == 0:
                    control.close()
                    _run_child(connection, compiler, memory_bytes)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # the engine is gone, and children may be busy


def _run_child(connection: Connection, compiler: GrammarCompiler, memory_bytes: int) -> None:
    def serve() -> None:
        _limit_memory(memory_bytes)  # now, so that this thread's stack does not count
        with contextlib.suppress(EOFError, ConnectionError, MemoryError):
            _serve_requests(connection, compiler)
        os._exit(0)

    def fail(error: BaseException) -> None:
        traceback.print_exception(error)
        os._exit(1)

    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF])
        thread = start_thread("guide", serve, fail)
        signal.sigwait([signal.SIGPROF])  # the credit is spent
        assert thread.native_id is not None
        os.setpriority(os.PRIO_PROCESS, thread.native_id, os.nice(0) + _COSTLY_NICENESS)
        thread.join()
    except BaseException as error:  # it must not return into the server's loop
        fail(error)


def _limit_memory(memory_bytes: int) -> None:
    limit = psutil.Process().memory_info().vms + memory_bytes
    with contextlib.suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # llguidance aborts at the limit
    with contextlib.suppress(OSError):  # a host that runs out of memory ends this process first
        Path("/proc/self/oom_score_adj").write_text("1000")


def _serve_requests(connection: Connection, compiler: GrammarCompiler) -> None:
    reusable_below = _peak_kib() + _REUSABLE_GROWTH_KIB
    connection.send(os.getpid())
    while True:
        request: MaskRequest = connection.recv()
        masks, problem = [], None
        if request.guide is not None:
            signal.setitimer(signal.ITIMER_PROF, _CREDIT_SECONDS)
        elif credit := _credit():
            earned = min(credit + _CREDIT_SECONDS_PER_TOKEN, _CREDIT_SECONDS)
            signal.setitimer(signal.ITIMER_PROF, earned)
        try:
            if request.guide is not None:
                choices = _Choices(compiler, request.guide)
            masks = choices.masks_after(request)
        except GuideError as error:
            problem = str(error)
        reusable = _credit() > 0 and _peak_kib() < reusable_below
        connection.send(MaskReply(masks, problem, reusable))


def _credit() -> float:
    return signal.getitimer(signal.ITIMER_PROF)[0]


def _peak_kib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a worker that drains still needs its masks
    descriptor, model, tokenizer, vocab_size, memory = sys.argv[1:]
    main(
        socket.socket(fileno=int(descriptor)),
        GrammarCompiler(Path(model), Path(tokenizer), int(vocab_size)),
        int(memory),
    )
