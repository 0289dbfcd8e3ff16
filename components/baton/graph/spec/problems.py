"""Collects a graph's mistakes, so that one run reports them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from baton.errors import BatonError
from baton.settings.schema.yaml_file import Section, place_of


class Problems(list[str]):
    @contextmanager
    def noted(self, prefix: str = "") -> Iterator[None]:
        """Keep the error of the block, and go on after it."""
        try:
            yield
        except BatonError as error:
            self.append(f"{prefix}{error}")

    def add(self, parent: Section, key: Any, problem: str) -> None:
        self.append(f"{place_of(parent, key, '')}: {key}: {problem}")

    def raise_any(self) -> None:
        if self:
            raise BatonError("\n".join(dict.fromkeys(self)))  # an anchor repeats its mistakes
