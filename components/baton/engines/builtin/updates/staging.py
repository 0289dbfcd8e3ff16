"""New values for a model's tensors, which wait in the host's memory until all are there."""

import functools
from collections.abc import Iterator
from types import FunctionType, MethodType

import torch

from baton.engines.builtin.layers.rotary import RotaryEmbedding
from baton.errors import BatonError


class StagedWeights:
    def __init__(self) -> None:
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, name: str, running: object, new: object) -> None:
        """`new` is that part of the model as a start would build it. It need not be kept."""
        targets, sources = dict(tensors_in(running)), dict(tensors_in(new))
        if targets.keys() != sources.keys() or not all(
            _fits(target, sources[path]) for path, target in targets.items()
        ):
            raise BatonError(
                f"{name} is stored in another form than in the running model, such as with other "
                "scales or without FP8"
            )
        self._pairs += ((target, sources[path].cpu()) for path, target in targets.items())

    def commit(self) -> None:
        """CUDA graphs hold the tensors' addresses, so the values are copied into them."""
        for target, source in self._pairs:
            if target.dtype == source.dtype and not target.is_mkldnn:
                target.copy_(source)
            else:
                target.data = source


def tensors_in(part: object, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Layers are plain objects and functions. Looking into them spares each family a list."""
    if isinstance(part, torch.Tensor):
        yield path, part
        return
    for name, member in _members(part).items():
        yield from tensors_in(member, f"{path}.{name}")


def _members(part: object) -> dict[object, object]:
    match part:
        case RotaryEmbedding():  # its table follows from the config
            return {}
        case dict():
            return part
        case tuple() | list():
            return dict(enumerate(part))
        case functools.partial():
            return _members((part.func, part.args, part.keywords))
        case MethodType():
            return {"self": part.__self__}
        case FunctionType():
            return _members([cell.cell_contents for cell in part.__closure__ or ()])
    return dict(getattr(part, "__dict__", {})) if type(part).__module__.startswith("baton.") else {}


def _fits(target: torch.Tensor, source: torch.Tensor) -> bool:
    """A CPU packs a weight in the narrowest type that holds its values, and has no graphs."""
    return target.shape == source.shape and (target.dtype == source.dtype or target.is_cpu)
