"""One run's progress on standard error: a bar in a terminal, and a few whole lines in a log."""

import sys
from typing import Self

from tqdm import tqdm

_LINES = 4  # in a log, one after each equal part of the work


class Progress:
    def __init__(self, name: str, total: int, unit: str = "request") -> None:
        self._unit = unit
        self._name = name
        self._total = total
        self._done = 0
        self._bar = tqdm(desc=name, total=total, unit=unit, disable=not sys.stderr.isatty())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.set_postfix_str("", refresh=False)
        self._bar.close()

    def show_phase(self, phase: str) -> None:
        if self._bar.disable:
            self._write(phase)
        else:
            self._bar.set_postfix_str(phase)

    def advance(self) -> None:
        self._done += 1
        self._bar.update()
        ends_a_part = self._done * _LINES % self._total < _LINES
        if self._bar.disable and ends_a_part:
            self._write(f"{self._done}/{self._total} {self._unit}s")

    def _write(self, text: str) -> None:
        print(f"{self._name}: {text}", file=sys.stderr, flush=True)
