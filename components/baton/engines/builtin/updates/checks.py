"""What new weights are refused for, in the same words for every kind of model."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import torch

from baton.engines.builtin.layers.fp8 import FP8
from baton.engines.builtin.models.weight_files import unknown_tensors
from baton.errors import BatonError

_FP8_NAN = 0x7F  # the bits below the sign; the type has no infinity


def require_same_model(
    folder: Path, running: Mapping[str, object], new: Mapping[str, object]
) -> None:
    for name in {**running, **new}:
        if running.get(name) != new.get(name):
            raise BatonError(
                f"{folder} holds another model: its {name} is {new.get(name)!r}, and the running "
                f"model's is {running.get(name)!r}"
            )


def refuse_missing(name: str, given: Collection[str] = ()) -> NoReturn:
    """A wrapper, such as `torch.compile`'s, puts a prefix before every name."""
    similar = [each for each in given if each.endswith(f".{name}")]
    hint = f", though they have {min(similar)}" if similar else ""
    raise BatonError(f"the new weights lack {name}{hint}; an update needs all of the model's")


def refuse_shape(name: str, shape: Sequence[int], expected: Sequence[int]) -> NoReturn:
    raise BatonError(f"{name} has the shape {tuple(shape)}, but the model's is {tuple(expected)}")


def require_known(folder: Path, unused: Collection[str]) -> None:
    if unknown := unknown_tensors(folder, unused):
        more = f", nor {len(unknown) - 1} more of those given" if len(unknown) > 1 else ""
        raise BatonError(f"the model has no tensor {unknown[0]}{more}")


def require_type(name: str, tensor: torch.Tensor, dtypes: Collection[torch.dtype]) -> None:
    if tensor.dtype not in dtypes:
        raise BatonError(f"{name} is {tensor.dtype}, not one of {', '.join(map(str, dtypes))}")


def require_finite(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
    """Also once it is rounded to `dtype`."""
    if tensor.dtype == FP8:
        if (tensor.view(torch.uint8) & _FP8_NAN).max() == _FP8_NAN:
            raise BatonError(f"{name} has NaN values")
    elif tensor.is_floating_point() and tensor.numel():
        extremes = torch.stack(tensor.aminmax())
        if not extremes.to(dtype).isfinite().all():
            cause = (
                "NaN values" if extremes.isnan().any() else f"values that are infinite in {dtype}"
            )
            raise BatonError(f"{name} has {cause}")


def require_tied(tensors: Mapping[str, torch.Tensor]) -> None:
    """On a GPU the output layer and the embeddings are one tensor, which cannot take two values."""
    if not torch.equal(*tensors.values()):
        raise BatonError(f"{' differs from '.join(tensors)}, but the running model ties the two")
