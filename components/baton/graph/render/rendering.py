"""What every target returns, and the last check that it holds no secret."""

from collections.abc import Mapping
from typing import NamedTuple

from baton.errors import BatonError
from baton.graph.parts import Graph
from baton.settings.redaction import redact


class Rendering(NamedTuple):
    text: str
    notes: list[str]  # what the user still has to do or know


def refuse_secrets(rendering: Rendering, graph: Graph, environ: Mapping[str, str]) -> None:
    """Secrets are only referred to, but one may also have been pasted into a flag or a file."""
    declared = {f"{name}_SECRET": value for name, value in graph.secret_values.items()}
    lines = rendering.text.splitlines()
    for line, hidden in zip(lines, redact(lines, {**environ, **declared}), strict=True):
        if hidden != line:
            raise BatonError(
                f"{graph.path}: the rendered file would show a secret, in `{hidden.strip()}`; "
                "pass it as a variable that is listed under `secrets`"
            )
