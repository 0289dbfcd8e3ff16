"""The supervisor's output: every process's lines, each behind that process's name."""

import codecs
import itertools
import logging
import math
import os
import re
import sys
import time
from collections.abc import Sequence

from baton.runtime.logs import as_json_line
from baton.runtime.output import NonBlockingWriter

SUPERVISOR = "baton"

_COLOURS = (36, 33, 32, 35, 34, 96, 93, 92, 95, 94)
_PROGRESS_SECONDS = 2
_MAX_LINE = 2**16
_PROGRESS_BAR = re.compile(r"\d+%\|")
_CURSOR_UP = "\x1b[A"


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


class LineSplitter:
    """Cuts a process's output into lines. A progress bar becomes a line now and then."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rest = self._progress = ""
        self._progress_at = -math.inf

    def feed(self, data: bytes) -> list[str]:
        """Empty `data` is the end of the output."""
        text = self._rest + self._decoder.decode(data, final=not data)
        *lines, self._rest = re.split(r"[\r\n]", text.replace(_CURSOR_UP, ""))
        if not data or len(self._rest) > _MAX_LINE:
            lines.append(self._rest)
            self._rest = ""
        return [line.rstrip() for line in lines if line.strip() and self._is_due(line)]

    def _is_due(self, line: str) -> bool:
        if not _PROGRESS_BAR.search(line):
            return True
        is_first_complete = "100%|" in line and "100%|" not in self._progress
        if not is_first_complete and time.monotonic() - self._progress_at < _PROGRESS_SECONDS:
            return False
        self._progress, self._progress_at = line, time.monotonic()
        return True
