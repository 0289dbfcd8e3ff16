"""Rotary position embeddings (RoPE)."""

import math

import torch
from msgspec import Struct

ROPE_TYPES = ("default", "linear", "llama3")


class RopeParameters(Struct, frozen=True, omit_defaults=True):
    """They are named as in a config.json. Unset ones stay out of a model's fingerprint."""

    rope_type: str
    rope_theta: float
    partial_rotary_factor: float = 1.0
    factor: float | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None

    def __post_init__(self) -> None:
        required = {
            "linear": ["factor"],
            "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
        }
        for name in required.get(self.rope_type, ()):
            if getattr(self, name) is None:
                raise ValueError(f"{self.rope_type} RoPE needs `{name}`")


class RotaryEmbedding:
    def __init__(
        self, parameters: RopeParameters, head_size: int, max_len: int, device: torch.device
    ) -> None:
        positions = torch.arange(max_len, dtype=torch.float32)
        angles = torch.outer(positions, _frequencies(parameters, head_size))
        angles = angles.double()  # in float32, the last bit of a cosine depends on the processor
        # [position, head_size] in float32: each position's cosines, then its sines.
        self.cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1).float().to(device)


def _frequencies(rope: RopeParameters, head_size: int) -> torch.Tensor:
    exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
    frequencies: torch.Tensor = 1.0 / (rope.rope_theta ** exponents.double()).float()
    if rope.rope_type == "default":
        return frequencies
    assert rope.factor is not None
    if rope.rope_type == "linear":
        return frequencies / rope.factor
    low, high = rope.low_freq_factor, rope.high_freq_factor
    assert low is not None and high is not None and rope.original_max_position_embeddings
    # Llama 3 keeps the waves that turn often within the original context, stretches the slow ones,
    # and blends those between.
    turns = rope.original_max_position_embeddings / (2 * math.pi / frequencies)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    blended: torch.Tensor = (1 - kept) * frequencies / rope.factor + kept * frequencies
    return blended
