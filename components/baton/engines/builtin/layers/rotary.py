"""Rotary position embeddings (RoPE)."""

from typing import Any

import msgspec
import torch

# What each type needs. All but the first take their frequencies from `transformers`.
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
FIXED_FREQUENCIES = (
    "This model's RoPE frequencies change with the length. Every request gets those for %s "
    "tokens, which --max-seq-len sets"
)


class RopeParameters(msgspec.Struct, frozen=True, omit_defaults=True):
    """They are named as in a config.json. Unset ones stay out of a model's fingerprint."""

    rope_type: str
    rope_theta: float
    partial_rotary_factor: float = 1.0
    factor: float | None = None
    original_max_position_embeddings: int | None = None
    attention_factor: float | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool | None = None
    short_factor: tuple[float, ...] | None = None
    long_factor: tuple[float, ...] | None = None
    # Where frequencies change with a sequence's length, they are fixed at those for this one.
    seq_len: int | None = None

    def __post_init__(self) -> None:
        for name in ROPE_TYPES.get(self.rope_type, ()):
            if getattr(self, name) is None:
                raise ValueError(f"{self.rope_type} RoPE needs `{name}`")


class RotaryEmbedding:
    """Kernels turn element i of a head's first half with element i of its second."""

    def __init__(
        self, parameters: RopeParameters, head_size: int, max_len: int, device: torch.device
    ) -> None:
        frequencies, scale = _frequencies(parameters, head_size)
        positions = torch.arange(max_len, dtype=torch.float32)
        # In float32, the last bit of a cosine would depend on the processor.
        angles = torch.outer(positions, frequencies).double()
        pairs, half = len(frequencies), head_size // 2
        table = torch.zeros(max_len, 2, half)
        table[:, 0, pairs:] = 1
        table[:, 0, :pairs], table[:, 1, :pairs] = angles.cos() * scale, angles.sin() * scale
        self.cos_sin = table.flatten(1).to(device)  # each position's cosines, then its sines
        # If only the start of a head rotates, queries and keys must come in this order. It pairs
        # the others too, with an angle of zero, and changes no query's product with a key.
        rest = range(2 * pairs, head_size)
        self.element_order = [*range(pairs), *rest[::2], *range(pairs, 2 * pairs), *rest[1::2]]


def _frequencies(rope: RopeParameters, head_size: int) -> tuple[torch.Tensor, float]:
    """Those of the pairs that rotate, and a factor for their cosines and sines."""
    if rope.rope_type == "default":  # importing `transformers` would add seconds to the start
        size = int(head_size * rope.partial_rotary_factor)
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        return 1.0 / (rope.rope_theta ** exponents.double()).float(), 1.0
    from transformers import PretrainedConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    # Their functions take LongRoPE's and YaRN's factor for the ratio of the two contexts.
    stretch = rope.factor if rope.rope_type in ("yarn", "longrope") else None
    context = (rope.original_max_position_embeddings or 0) * (stretch or 1)
    fields = msgspec.to_builtins(rope)
    config: Any = PretrainedConfig()
    config.head_dim, config.hidden_size, config.num_attention_heads = head_size, head_size, 1
    config.max_position_embeddings = context
    # transformers 5 reads `rope_parameters`, and 4 read the others.
    vars(config).update(fields, rope_parameters=fields, rope_scaling=fields)
    compute = ROPE_INIT_FUNCTIONS[rope.rope_type]
    frequencies, scale = compute(config, torch.device("cpu"), seq_len=rope.seq_len)
    return frequencies, scale
