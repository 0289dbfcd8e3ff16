"""The activations of gated feed-forward layers, as the constants of one formula."""

import math
from typing import NamedTuple


class Activation(NamedTuple):
    """`gate * sigmoid(slope * gate + cubic * gate**3) * (up + offset)`. The defaults are SiLU."""

    slope: float = 1.0
    cubic: float = 0.0
    offset: float = 0.0
    limit: float | None = None  # first, `gate` is clamped from above and `up` from both sides


SILU = Activation()
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # 1 + tanh(x) is 2 sigmoid(2x)
GELU_TANH = Activation(_GELU_SLOPE, _GELU_SLOPE * 0.044715)

# By their names in a config.json.
ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}
