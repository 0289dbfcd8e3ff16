"""The table of rotary position angles."""

import math

import torch

from baton.engines.builtin.models.config import ModelConfig


def rope_table(config: ModelConfig) -> torch.Tensor:
    """`[context, head_dim]` in float32: each position's cosines, then its sines."""
    angles = torch.outer(torch.arange(config.context, dtype=torch.float32), _frequencies(config))
    return torch.cat((angles.cos(), angles.sin()), dim=1)


def _frequencies(config: ModelConfig) -> torch.Tensor:
    rope = config.rope
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies: torch.Tensor = 1.0 / rope["rope_theta"] ** exponents
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Waves that turn often within the original context are kept, slow ones are stretched, and
        # those between are blended.
        turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    return frequencies
