"""Puts the backend's kernels in place of a model's matrix products and RMS norms."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from baton.engines.builtin.layers.backend import Backend
from baton.engines.builtin.layers.linear import Transform
from baton.engines.builtin.layers.norm import RMSNorm

_ACTIVATIONS = tuple(each[0] if isinstance(each, tuple) else each for each in ACT2CLS.values())
# On a CPU these round otherwise at the end of a thread's share, which moves with the batch.
_UNEVEN_FUNCTIONS = {"silu", "gelu", "sigmoid", "softplus", "mish", "elu"}


class _OneRowAtATime(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self._activation = activation

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = [self._activation(row) for row in inputs.flatten(0, -2)]
        return torch.stack(rows).view(inputs.shape) if rows else inputs


class UnevenCalls(TorchFunctionMode):
    """Notes each such function that a model calls on several rows at once, within its block."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in _UNEVEN_FUNCTIONS and args and args[0].ndim > 1:
            self.names.add(func.__name__)
        return func(*args, **kwargs or {})


class RowWise(nn.Module):
    def __init__(self, function: Transform, like: torch.Tensor, output_size: int) -> None:
        super().__init__()
        self.function, self._output_size = function, output_size
        # Models look up a weight's type, shape and device. This one takes no memory.
        self.weight = like.new_zeros(()).expand(like.shape)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        shape = (*inputs.shape[:-1], self._output_size)
        if not inputs.numel():  # an expert that no token chose
            return inputs.new_empty(shape)
        return self.function(inputs.reshape(-1, inputs.shape[-1]).contiguous()).view(shape)


class HeadTap(nn.Module):
    """Stands in for the output layer, which the engine runs on only the rows that it needs.

    It keeps its input. Its two logits show what the model does to them afterwards.
    """

    _SMALL, _LARGE = 2.0**-10, 2.0**30

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = weight.new_zeros(()).expand(weight.shape)
        self.hidden_states = self.weight
        self._logits = torch.tensor([[[self._SMALL, self._LARGE]]], device=weight.device)

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        self.hidden_states = hidden_states[0]
        return self._logits.clone()

    def scale_and_cap(self, logits: torch.Tensor) -> tuple[float, float | None]:
        small, large = logits.flatten().tolist()
        scale = small / self._SMALL
        return scale, large if large < scale * self._LARGE / 2 else None


def use_backend(model: nn.Module, backend: Backend, by_row: bool) -> None:
    """With `by_row`, its activations take one row at a time."""
    for parent in [module for module in model.modules() if any(module.children())]:
        for name in [name for name, _ in parent.named_children()]:
            child = getattr(parent, name)
            if (replacement := on_backend(child, backend)) is not None:
                setattr(parent, name, replacement)
            elif by_row and isinstance(child, _ACTIVATIONS):
                setattr(parent, name, _OneRowAtATime(child))


def on_backend(module: nn.Module, backend: Backend) -> nn.Module | None:
    """What takes the module's place, if the backend has a kernel for it."""
    return _linear(module, backend) or _norm(module, backend)


def other_matrix(model: nn.Module) -> str | None:
    """The name of a weight that the model still multiplies by on its own, such as an expert's."""
    for prefix, module in model.named_modules():
        if not isinstance(module, nn.Embedding):
            for name, parameter in module.named_parameters(prefix, recurse=False):
                if parameter.ndim > 1 and "norm" not in name:
                    return str(name)
    return None


def _linear(module: Any, backend: Backend) -> nn.Module | None:
    if type(module) not in (nn.Linear, Conv1D):
        return None
    weight = module.weight.data.T.contiguous() if type(module) is Conv1D else module.weight.data
    bias = None if module.bias is None else module.bias.data
    return RowWise(backend.linear(weight, bias), module.weight.data, len(weight))


def _norm(module: Any, backend: Backend) -> nn.Module | None:
    """Each family has a class of its own, so a norm is known by what it computes."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: each.ndim for name, each in module.named_parameters()}
    if not type(module).__name__.endswith("RMSNorm") or eps is None or shapes != {"weight": 1}:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    stored = module.weight.data
    rows = torch.linspace(-1, 3, len(stored)).to(stored)[None, None]
    for weight in (stored, stored.float() + 1):
        expected = torch.rms_norm(rows.float(), stored.shape, weight.float(), eps)
        if torch.allclose(module(rows).float(), expected, rtol=0.02, atol=1e-4):
            return RowWise(RMSNorm(weight, eps, backend).normalize, stored, len(stored))
    return None
