"""`${NAME}` and `${NAME:-default}`. They are filled in after parsing, so a value stays text."""

import re
from collections.abc import Mapping

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
REFERENCE = re.compile(rf"\$\{{(?P<name>{NAME})(?::-(?P<default>[^{{}}]*))?\}}")

_ANY_START = re.compile(rf"\$\$\{{|{REFERENCE.pattern}|\$\{{")
_ON_ONE_LINE = re.compile(rf"\$\{{{NAME}(:-[^{{}}\r\n\"']*)?\}}")
_PUNCTUATION = "{}[],:?#"
_MASKS = "".join(chr(0xFDD0 + n) for n in range(len(_PUNCTUATION)))  # Unicode's noncharacters


class UnsetError(ValueError):
    """A variable has neither a value nor a default."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"the variable {name} is not set; export it, or write ${{{name}:-default}}"
        )
        self.name = name


def mask(source: str) -> str:
    """Hide the punctuation of references from YAML, which would choke on `{port: ${PORT}}`."""
    hidden = str.maketrans(_PUNCTUATION, _MASKS)
    return _ON_ONE_LINE.sub(lambda match: match[0].translate(hidden), source)


def unmask(text: str) -> str:
    return text.translate(str.maketrans(_MASKS, _PUNCTUATION))


def escape(text: str) -> str:
    """What `expand` turns into `text`."""
    return text.replace("${", "$${")


def names_in(text: str) -> list[str]:
    return [match["name"] for match in _ANY_START.finditer(text) if match["name"]]


def expand(text: str, environ: Mapping[str, str]) -> str:
    """As in a shell, the default also replaces an empty value. Raises ValueError."""

    def value(match: re.Match[str]) -> str:
        name, default = match["name"], match["default"]
        if match[0] == "$${":
            return "${"
        if name is None:
            raise ValueError(
                "expected ${NAME}, or ${NAME:-default} with no braces in the default; "
                "write $${ for a plain ${"
            )
        if default is not None:
            return environ.get(name) or default
        if name not in environ:
            raise UnsetError(name)
        return environ[name]

    return _ANY_START.sub(value, text)
