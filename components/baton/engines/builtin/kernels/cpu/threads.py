"""The threads that help with a kernel's programs.

OpenMP makes a launch wait for every thread of its team, also for one whose core another process
has. Here the caller starts alone, and waits only for the helpers that came in time to take part.
"""

import contextlib
import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from baton.engines.builtin.kernels.cpu.compiler import load

# A helper yields its core this often, for a millisecond or two, before it sleeps.
_IDLE_TURNS = 3000

# A job is an array of 64-bit words, the first of which is the function to call with it. The board
# has the open job or null, the number of jobs so far, the helpers at work, and those gone to sleep.
_SOURCE = f"""
declare i32 @sched_yield()

define void @run(ptr %board, ptr %job) {{
  %serial = getelementptr i64, ptr %board, i64 1
  %working = getelementptr i64, ptr %board, i64 2
  store atomic ptr %job, ptr %board seq_cst, align 8
  atomicrmw add ptr %serial, i64 1 seq_cst
  %function = load ptr, ptr %job
  call void %function(ptr %job)
  store atomic ptr null, ptr %board seq_cst, align 8
  br label %check
check:
  %count = load atomic i64, ptr %working seq_cst, align 8
  %done = icmp eq i64 %count, 0
  br i1 %done, label %end, label %wait
wait:
  call i32 @sched_yield()
  br label %check
end:
  ret void
}}

define void @help(ptr %board) {{
start:
  %serial = getelementptr i64, ptr %board, i64 1
  %working = getelementptr i64, ptr %board, i64 2
  %asleep = getelementptr i64, ptr %board, i64 3
  br label %look
look:
  %seen = phi i64 [0, %start], [%now, %leave], [%now, %idle]
  %turns = phi i64 [0, %start], [0, %leave], [%more_turns, %idle]
  %now = load atomic i64, ptr %serial seq_cst, align 8
  %is_new = icmp ne i64 %now, %seen
  br i1 %is_new, label %join, label %idle
join:
  ; It counts itself first, so that a job which it then finds open stays in memory.
  atomicrmw add ptr %working, i64 1 seq_cst
  %job = load atomic ptr, ptr %board seq_cst, align 8
  %is_open = icmp ne ptr %job, null
  br i1 %is_open, label %work, label %leave
work:
  %function = load ptr, ptr %job
  call void %function(ptr %job)
  br label %leave
leave:
  atomicrmw sub ptr %working, i64 1 seq_cst
  br label %look
idle:
  call i32 @sched_yield()
  %more_turns = add i64 %turns, 1
  %stays = icmp ult i64 %more_turns, {_IDLE_TURNS}
  br i1 %stays, label %look, label %end
end:
  atomicrmw add ptr %asleep, i64 1 seq_cst
  ret void
}}
"""
_ASLEEP = 3


class Team:
    def __init__(self) -> None:
        self._code = load(_SOURCE)
        address, pointer = self._code.get_function_address, ctypes.c_void_p
        self._run = ctypes.CFUNCTYPE(None, pointer, pointer)(address("run"))
        self._help = ctypes.CFUNCTYPE(None, pointer)(address("help"))
        self._board = (ctypes.c_int64 * 4)()
        self._helpers = ThreadPoolExecutor(os.cpu_count(), "kernels")
        self._num_woken = 0
        self._lock = threading.Lock()

    def run(self, job: Any, num_threads: int) -> None:
        """Engines of one process take turns, since each launch can use every core."""
        with self._lock:
            # Once the main thread has ended, pools take no work, and the caller runs alone.
            with contextlib.suppress(RuntimeError):
                while self._num_woken - self._board[_ASLEEP] < num_threads - 1:
                    self._helpers.submit(self._help, self._board)
                    self._num_woken += 1
            self._run(self._board, job)
