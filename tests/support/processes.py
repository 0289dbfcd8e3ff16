"""Real processes for tests: started with their output kept, and never left behind."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]  # on every PYTHONPATH, so that a flag can name `tests.support.x`

# The developer's own settings must not reach a test's processes.
_OUTSIDE_SETTINGS = ("DYN_", "BATON_", "TRTLLM_", "ETCD_")


def wait_until(condition, what, seconds=20):
    """Return the first true value of `condition()`. `what` is text, or a function that gives it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {seconds} s for {what() if callable(what) else what}")
        time.sleep(0.05)
    return result


def environment(extra=None):
    kept = {name: v for name, v in os.environ.items() if not name.startswith(_OUTSIDE_SETTINGS)}
    kept["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), kept.get("PYTHONPATH")]))
    return kept | {name: str(value) for name, value in (extra or {}).items()}


def run_module(module, *args, env=None, cwd=None):
    """Run `python -m module` to its end."""
    return subprocess.run(
        [sys.executable, "-m", module, *map(str, args)],
        env=environment(env),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=120,
    )


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_gone(processes):
    wait_until(lambda: not any(map(_is_running, processes)), lambda: f"the end of {processes}")


class Running:
    """`python -m module` in the background. Leaving a `with` block kills it and its children."""

    def __init__(self, module, *args, env=None):
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, args)],
            env=environment(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._lines = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        self.kill()
        if error_type is not None:
            print(self.output)

    @property
    def output(self):
        return "".join(self._lines)

    def family(self):
        """This process and all below it."""
        process = psutil.Process(self.process.pid)
        return [process, *process.children(recursive=True)]

    def wait_for_output(self, text, seconds=120):
        wait_until(
            lambda: text in self.output or not self._reader.is_alive(),
            lambda: f"{text!r} in:\n{self.output}",
            seconds,
        )
        assert text in self.output, f"the process ended without printing {text!r}:\n{self.output}"

    def wait(self, seconds=60):
        """The exit status."""
        status = self.process.wait(seconds)
        self._reader.join(10)
        return status

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.wait()

    def kill(self):
        if self.process.poll() is None:
            for process in self.family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.wait()

    def _read(self):
        with self.process.stdout:
            for line in self.process.stdout:
                self._lines.append(line)
