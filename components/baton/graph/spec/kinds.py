"""The kinds of single value in a graph. Each reads itself and gives its own JSON Schema."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from baton.graph.spec.graph import Secret
from baton.graph.spec.problems import Problems
from baton.settings.schema.json_schema import (
    SCALAR,
    Schema,
    choice_schema,
    number_schema,
    or_variable,
)
from baton.settings.schema.spelling import suggestion
from baton.settings.schema.values import shown, to_float, to_int
from baton.settings.schema.yaml_file import Section, spelling_of


@dataclass(frozen=True)
class Kind(ABC):
    help: str

    def read(self, parent: Section, key: Any, problems: Problems) -> Any:
        """The checked value. None if it is absent, empty or wrong."""
        if parent.get(key) in (None, ""):
            return None
        try:
            return self._read(parent, key, problems)
        except ValueError as error:
            problems.add(parent, key, str(error))
            return None

    def schema(self) -> Schema:
        return {"description": self.help} | self._schema()

    @abstractmethod
    def _read(self, parent: Section, key: Any, problems: Problems) -> Any:
        """Raises ValueError with the reason."""

    @abstractmethod
    def _schema(self) -> Schema: ...


@dataclass(frozen=True)
class Text(Kind):
    pattern: str | None = None
    expected: str = ""  # the pattern in words

    def _read(self, parent: Section, key: Any, problems: Problems) -> str | Secret:
        if isinstance(secret := parent[key], Secret):
            single(secret.value, secret.value or "")
            return secret
        text = single(parent[key], spelling_of(parent, key))
        if self.pattern and not re.fullmatch(self.pattern, text):
            raise ValueError(f"expected {self.expected}, got {text!r}")
        return text

    def _schema(self) -> Schema:
        return or_variable(SCALAR | {"pattern": f"^({self.pattern})$"}) if self.pattern else SCALAR


@dataclass(frozen=True)
class Choice(Kind):
    choices: tuple[str, ...]

    def _read(self, parent: Section, key: Any, problems: Problems) -> str:
        text = single(parent[key], spelling_of(parent, key))
        if text not in self.choices:
            hint = suggestion(text, self.choices)
            raise ValueError(f"expected one of {', '.join(self.choices)}, got {text!r}{hint}")
        return text

    def _schema(self) -> Schema:
        return choice_schema(self.choices)


@dataclass(frozen=True)
class Number(Kind):
    minimum: int
    maximum: int
    whole: bool = True

    def _read(self, parent: Section, key: Any, problems: Problems) -> float:
        number = to_int(parent[key]) if self.whole else to_float(parent[key])
        if not self.minimum <= number <= self.maximum:
            raise ValueError(f"expected {self.minimum} to {self.maximum}, got {number:g}")
        return number

    def _schema(self) -> Schema:
        return number_schema(self.whole, minimum=self.minimum, maximum=self.maximum)


@dataclass(frozen=True)
class Words(Kind):
    """A list. As one text, which is all that `--set` and a variable can give, it is split."""

    separator: str = r"[,\s]+"

    def _read(self, parent: Section, key: Any, problems: Problems) -> tuple[str, ...]:
        value = parent[key]
        if isinstance(value, list):
            return tuple(single(item, str(item)) for item in value if item not in (None, ""))
        return tuple(
            filter(None, re.split(self.separator, single(value, spelling_of(parent, key))))
        )

    def _schema(self) -> Schema:
        return {"anyOf": [SCALAR, {"type": "array", "items": SCALAR}]}


def single(value: object, text: str) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"expected a single value, got {shown(value)}")
    if "\0" in text:
        raise ValueError("a value cannot hold a NUL character")
    return text
