"""Collects a graph's mistakes, so that one run reports them all."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from baton.errors import BatonError
from baton.settings.schema.yaml_file import Section, place_of


class TooManyProblems(Exception):
    """It is not a `BatonError`, which would only be noted as one more problem."""


class Problems(list[str]):
    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit

    def append(self, problem: str) -> None:
        if len(self) == self._limit:
            raise TooManyProblems
        super().append(problem)

    @contextmanager
    def noted(self, prefix: str = "") -> Iterator[None]:
        """Keep the error of the block, and go on after it."""
        try:
            yield
        except BatonError as error:
            self.append(f"{prefix}{error}")

    def add(self, parent: Section, key: Any, problem: str) -> None:
        self.append(f"{place_of(parent, key, '')}: {key}: {problem}")

    def sort_by_line(self, start: int) -> None:
        """Sort those from index `start` on. One that `--set` made has no line, and comes last."""

        def line(problem: str) -> float:
            match = re.search(r":(\d+): ", problem)
            return int(match[1]) if match else math.inf

        self[start:] = sorted(self[start:], key=line)

    def raise_any(self) -> None:
        if self:
            raise BatonError("\n".join(dict.fromkeys(self)))  # an anchor repeats its mistakes
