"""The fields of a config.json that all families share, under the names that it gives them.

They are read here because importing `transformers` for them would take seconds at every start.
"""

from typing import Annotated, Any

import msgspec

from baton.engines.builtin.layers.rotary import RopeParameters

Size = Annotated[int, msgspec.Meta(gt=0)]

# Those that change the KV cache which the same weights compute. Workers may differ in any other.
_FINGERPRINT_FIELDS = (
    "model_type",
    "num_attention_heads",
    "num_kv_heads",
    "head_size",
    "rms_norm_eps",
    "hidden_act",
    "rope",
)


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A family's subclass adds its own fields, and overrides the defaults in which it differs."""

    model_type: str
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    # transformers 5 writes `rope_parameters`, and 4 wrote the other three.
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10000.0
    partial_rotary_factor: float | None = None
    # These three do not come from the file under their names.
    checkpoint_dtype: str | None = None
    max_seq_len: int | None = None
    has_tower: bool = False  # whether this is the language half of a vision-language model

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def max_model_len(self) -> int:
        return self.max_seq_len or self.max_position_embeddings

    @property
    def active_sliding_window(self) -> int | None:
        """The sliding window, if any layer has one."""
        return None

    @property
    def rope(self) -> RopeParameters:
        given = self.rope_scaling or self.rope_parameters or {}
        defaults = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor or 1,
        }
        if (defaults | given)["rope_type"] == "llama3":
            defaults["original_max_position_embeddings"] = self.max_position_embeddings
        return msgspec.convert(defaults | given, RopeParameters)

    def fingerprint_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FINGERPRINT_FIELDS}
