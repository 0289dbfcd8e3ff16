"""The supervisor's output: every process's lines, each behind that process's name."""

import itertools
import logging
import os
import sys
from collections.abc import Sequence

from baton.runtime.logs import as_json_line
from baton.runtime.output import NonBlockingWriter

SUPERVISOR = "baton"

_COLOURS = (36, 33, 32, 35, 34, 96, 93, 92, 95, 94)


class Console:
    """Never waits for its reader. Lines that the reader leaves too long are dropped and counted."""

    def __init__(self, names: Sequence[str], as_json: bool = False) -> None:
        self._as_json = as_json
        names = [SUPERVISOR, *names]
        self._width = max(map(len, names))
        self._is_coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        self._colours = dict(zip(names, itertools.cycle(_COLOURS)))
        self._output = NonBlockingWriter(
            sys.stdout.fileno(), lambda text: _encode(self._format(text))
        )
        logging.lastResort = _LogHandler(self)  # asyncio's own errors would wait for stderr

    def log(self, text: str, name: str = SUPERVISOR) -> None:
        self._output.write(_encode(self._format(text, name)))

    def show(self, text: str) -> None:
        """For what a script may be waiting for, which is never dropped to make room."""
        self._write_undroppable(as_json_line(text.strip(), SUPERVISOR) if self._as_json else text)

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
