"""The refusal of a model that the engine would serve wrongly."""

import contextlib
from collections.abc import Iterator

from baton.contract import StartError


class UnsupportedModelError(Exception):
    """Its text is the reason, such as "its attention is bidirectional"."""


@contextlib.contextmanager
def refusing(name: str) -> Iterator[None]:
    """Add the model's name, as the user gave it, to a reason that the block raises."""
    try:
        yield
    except UnsupportedModelError as reason:
        raise StartError(f"the built-in engine cannot run {name}: {reason}") from None
