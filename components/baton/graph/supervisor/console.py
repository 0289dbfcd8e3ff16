"""The supervisor's output: every process's lines, each behind that process's name."""

import contextlib
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence

from baton.contract.log_format import printable
from baton.graph.logs.entries import SUPERVISOR
from baton.graph.logs.writer import LogWriter, write_groups
from baton.graph.plan.launch_plan import LaunchPlan
from baton.runtime.lifecycle import ERROR_PREFIX
from baton.runtime.logs import as_json_line
from baton.runtime.output import NonBlockingWriter
from baton.runtime.state import StateDir

_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_COLOURS = (36, 33, 32, 35, 34, 96, 93, 92, 95, 94)


class Console:
    """Never waits for its reader. Lines that the reader leaves too long are dropped and counted."""

    def __init__(self, names: Sequence[str], as_json: bool = False) -> None:
        self._as_json = as_json
        self._files: LogWriter | None = None
        names = [SUPERVISOR, *names]
        self._width = max(map(len, names))
        self._is_coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        self._colours = dict(zip(names, itertools.cycle(_COLOURS)))
        self._output = NonBlockingWriter(
            sys.stdout.fileno(), lambda text: _encode(self._format(text))
        )
        logging.lastResort = _LogHandler(self)  # asyncio's own errors would wait for stderr

    def log(self, text: str, name: str = SUPERVISOR) -> None:
        text = printable(_COLOUR_CODE.sub("", text))
        self._output.write(_encode(self._format(text, name)))
        self._record(text, name)

    def warn(self, text: str) -> None:
        self.log(f"WARNING {text}")

    def error(self, text: str) -> None:
        self.log(f"ERROR {text}")

    def show(self, text: str) -> None:
        """For what a script may be waiting for, which is never dropped to make room."""
        self._record(text.strip().partition("\n")[0])
        self._write_undroppable(as_json_line(text.strip(), SUPERVISOR) if self._as_json else text)

    @contextlib.contextmanager
    def recording(self, plan: LaunchPlan, state_dir: StateDir) -> Iterator[None]:
        """Also keep the lines for `baton logs`, and the error that ends the block.

        Only the holder of the state directory's lock may.
        """
        self._files = LogWriter(state_dir, plan.frontend.log_json)
        write_groups(state_dir, plan.launches)
        try:
            yield
        except Exception as error:
            for line in f"{ERROR_PREFIX}{error}".splitlines():
                self._record(line)
            raise
        self._record("The graph has stopped")

    def _record(self, text: str, name: str = SUPERVISOR) -> None:
        if self._files is not None:
            self._files.log(printable(text), name)

    def _write_undroppable(self, line: str) -> None:
        self._output.write(_encode(line), droppable=False)

    def _format(self, text: str, name: str = SUPERVISOR) -> str:
        return as_json_line(text, name) if self._as_json else f"{self._prefix(name)} {text}"

    def _prefix(self, name: str) -> str:
        colour = self._colours.setdefault(name, _COLOURS[len(self._colours) % len(_COLOURS)])
        prefix = f"{name:<{self._width}} |"
        return f"\x1b[{colour}m{prefix}\x1b[0m" if self._is_coloured else prefix


class _LogHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.WARNING)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        for line in self.format(record).splitlines():
            self._console.log(line)


def _encode(line: str) -> bytes:
    return f"{line}\n".encode(errors="replace")
