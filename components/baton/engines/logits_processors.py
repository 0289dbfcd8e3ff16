"""Users' logits processors: one interface for every engine. Importing this does not import torch.

`--logits-processor package.module:factory` names a `ProcessorFactory`. It is called once for each
choice of each request, and again wherever that choice goes on: on the decode worker, or after a
migration. So a processor must be a function of its arguments, and keep no state that matters.
"""

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from baton.contract import Sampling, StartError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, slots=True)
class ProcessorInfo:
    """What a factory knows about the choice that it is asked to steer."""

    model: str  # a Hugging Face name or a folder
    sampling: Sampling
    choice: int = 0


# Takes (prompt ids, output ids so far, 1-D logits of the next token) and edits the logits in place.
Processor: TypeAlias = Callable[[Sequence[int], Sequence[int], "torch.Tensor"], None]
# Returns None to leave the choice alone.
ProcessorFactory: TypeAlias = Callable[[ProcessorInfo], Processor | None]


def resolve_factories(names: Iterable[str]) -> tuple[ProcessorFactory, ...]:
    """Import each `package.module:factory`, or raise a `StartError` that says why not."""
    return tuple(_resolve(name) for name in names)


def build_processors(
    factories: Iterable[ProcessorFactory], info: ProcessorInfo
) -> tuple[Processor, ...]:
    """One choice's processors, in the order in which they apply. A factory's error propagates."""
    built = (factory(info) for factory in factories)
    return tuple(processor for processor in built if processor is not None)


def _resolve(name: str) -> ProcessorFactory:
    module, _, attribute = name.partition(":")
    if not module or not attribute:
        raise StartError(f"--logits-processor {name!r} must have the form package.module:factory")
    try:
        factory: object = pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's code, which can raise anything
        raise StartError(
            f"--logits-processor {name!r} cannot be loaded ({type(error).__name__}: {error}); "
            "check the name, and that the module is installed or on PYTHONPATH"
        ) from None
    if not callable(factory):
        raise StartError(
            f"--logits-processor {name!r} must be a function, but its type is "
            f"{type(factory).__name__}"
        )
    return factory
