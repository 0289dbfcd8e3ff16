"""What every target returns, and the last check that it holds no secret."""

import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import yaml

from baton.errors import BatonError
from baton.graph.render.containers import literal
from baton.graph.spec.graph import Graph
from baton.graph.spec.variables import escape
from baton.settings.redaction import redact


class Rendering(NamedTuple):
    text: str
    notes: list[str]  # what the user still has to do or know


def refuse_secrets(rendering: Rendering, graph: Graph, environ: Mapping[str, str]) -> None:
    """Secrets are only referred to, but one may also have been pasted into a flag or a file."""
    declared = {f"{name}_SECRET": value for name, value in graph.secret_values.items()}
    spellings = {
        f"{n}_{name}": spelling
        for name, value in {**environ, **declared}.items()
        for n, spelling in enumerate(_spellings(value.strip()))
    }
    lines = rendering.text.splitlines()
    for line, hidden in zip(lines, redact(lines, spellings), strict=True):
        if hidden != line:
            raise BatonError(
                f"{graph.path}: the rendered file would show a secret, in `{hidden.strip()}`; "
                "pass it as a variable that is listed under `secrets`"
            )


def _spellings(value: str) -> Iterator[str]:
    """A rendered file escapes quotes, `$` and line ends."""
    for text in dict.fromkeys((value, literal(value), escape(value))):
        yield text
        yield yaml.safe_dump(text, default_style='"', width=sys.maxsize).strip()[1:-1]
