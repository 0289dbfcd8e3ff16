"""Reads FP8 weights and the KV cache's scales, under each name and shape that they are saved in."""

import itertools
import math

import torch

from baton.arithmetic import ceil_div
from baton.contract import StartError
from baton.engines.builtin.layers.fp8 import BLOCK_SIZE, FP8, Fp8Weight, Weight
from baton.engines.builtin.models.checkpoint import Checkpoint
from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.models.slices import Extent, Slice, selected, whole_shape

# A token's activations get a scale of their own as it runs, and queries stay in 16 bits.
_STATIC_SCALES = ("input_scale", "activation_scale")
_ATTENTION_SCALES = ("q_scale", "q_proj.q_scale")
# Those of compressed-tensors, of ModelOpt, and of two kinds of early checkpoint.
_KV_SCALES = (
    ("k_scale", "v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
    ("kv_scale",),
)


def read_weight(config: ModelConfig, checkpoint: Checkpoint, name: str, *shape: Extent) -> Weight:
    """A checkpoint may leave any matrix unquantized, so each is taken as it was stored."""
    if not config.has_fp8_weights:
        return checkpoint.tensor(name, *shape)
    stored = checkpoint.tensor_or_fp8(name, *shape)
    if stored.dtype != FP8:
        return stored
    # In spite of its name, `_scale_inv` is a factor too.
    scale_name = f"{name}_scale_inv" if checkpoint.has(f"{name}_scale_inv") else f"{name}_scale"
    whole = whole_shape(shape)
    scales = _by_output(checkpoint.numbers(scale_name), whole, config.weight_format == "fp8-blocks")
    if scales is None:
        raise StartError(
            f"{scale_name} has no scale for each tensor, output or block of a weight of the shape "
            f"{whole}; use the config.json that was saved with these weights"
        )
    module = f"{name.removesuffix('.weight')}." if name.endswith(".weight") else f"{name}_"
    _drop(checkpoint, [module + each for each in _STATIC_SCALES])
    scales, inputs = selected(scales, shape[:-1]), shape[-1]
    if isinstance(inputs, Slice) and scales.shape[-1] > 1:
        if inputs.start % BLOCK_SIZE:  # the kernels' blocks would not be the checkpoint's
            by_input = scales.repeat_interleave(BLOCK_SIZE, -1).narrow(
                -1, inputs.start, len(inputs)
            )
            return stored.float().mul_(by_input).to(checkpoint.dtype)
        scales = selected(scales, (*scales.shape[:-1], inputs.groups(BLOCK_SIZE)))
    scales = scales.clone(memory_format=torch.contiguous_format)
    return Fp8Weight(stored.view(torch.uint8), scales, checkpoint.dtype)


def read_kv_scales(checkpoint: Checkpoint, attention: str, num_heads: int) -> torch.Tensor | None:
    """`[key or value, KV head]`, if the checkpoint has them for the module of that name."""
    for parts in _KV_SCALES:
        names = [f"{attention}.{part}" for part in parts]
        if checkpoint.has(names[0]):
            scales = [checkpoint.numbers(name) for name in names]
            for name, each in zip(names, scales, strict=True):
                if len(each) not in (1, num_heads) or not (each.isfinite() & (each > 0)).all():
                    raise StartError(f"{name} must be one positive number, or one for each KV head")
            return torch.stack([scales[0].expand(num_heads), scales[-1].expand(num_heads)])
    return None


def drop_kv_scales(checkpoint: Checkpoint, attention: str) -> None:
    parts = itertools.chain(_ATTENTION_SCALES, *_KV_SCALES)
    _drop(checkpoint, [f"{attention}.{part}" for part in parts])


def _by_output(
    scales: torch.Tensor, shape: tuple[int, ...], has_blocks: bool
) -> torch.Tensor | None:
    *stack, outputs, inputs = shape
    count, grid = math.prod(stack), (ceil_div(outputs, BLOCK_SIZE), ceil_div(inputs, BLOCK_SIZE))
    if has_blocks and len(scales) == count * math.prod(grid):
        by_row = scales.view(*stack, *grid).repeat_interleave(BLOCK_SIZE, dim=-2)
        return by_row[..., :outputs, :].contiguous()
    if len(scales) not in (1, count, count * outputs):
        return None
    return scales.repeat_interleave(count * outputs // len(scales)).view(*stack, outputs, 1)


def _drop(checkpoint: Checkpoint, names: list[str]) -> None:
    for name in filter(checkpoint.has, names):
        checkpoint.numbers(name)
