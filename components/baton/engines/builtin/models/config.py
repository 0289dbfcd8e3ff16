"""The fields of a config.json that families share, under the names that it gives them.

They are read here because importing `transformers` for them would take seconds at every start.
"""

from typing import Annotated, Any, ClassVar

import msgspec

from baton.engines.builtin.layers.activation import ACTIVATIONS, Activation
from baton.engines.builtin.layers.moe import Routing
from baton.engines.builtin.layers.rotary import ROPE_TYPES, RopeParameters
from baton.engines.builtin.models.quantization import WeightFormat

Size = Annotated[int, msgspec.Meta(gt=0)]
Scale = Annotated[float, msgspec.Meta(gt=0)]

SLIDING, FULL = "sliding_attention", "full_attention"

# Those that change the KV cache which the same weights compute. Workers may differ in any other.
_FINGERPRINT_FIELDS = (
    "model_type",
    "num_attention_heads",
    "num_kv_heads",
    "head_size",
    "rms_norm_eps",
    "activation",
    "routing",
    "embedding_scale",
    "residual_scale",
    "attention_scale",
    "attention_cap",
    "ropes",
    "windows",
)


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A family's subclass adds its own fields, and overrides whatever it differs in."""

    is_native: ClassVar[bool] = True
    rotates_partly: ClassVar[bool] = False  # whether it heeds `partial_rotary_factor`
    norm_offset: ClassVar[float] = 0  # it is added to the weights of every norm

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
    original_max_position_embeddings: Size | None = None  # it overrules that of the scaling
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    # transformers 5 writes `rope_parameters`, and 4 wrote the other three.
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10000.0
    partial_rotary_factor: float | None = None
    # These four do not come from the file under their names.
    checkpoint_dtype: str | None = None
    weight_format: WeightFormat | None = None
    max_seq_len: int | None = None
    vision_type: str | None = None  # of the vision-language model whose language half this is

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def has_fp8_weights(self) -> bool:
        return self.weight_format in ("fp8", "fp8-blocks")

    @property
    def max_model_len(self) -> int:
        return self.max_seq_len or self.max_position_embeddings

    @property
    def longest_context(self) -> int:
        """RoPE's scaling may stretch the context past `max_position_embeddings`."""
        stretched = [
            int((rope.original_max_position_embeddings or 0) * (rope.factor or 1))
            for rope in self.ropes
            if rope is not None and rope.rope_type in ("yarn", "dynamic")
        ]
        return max([self.max_position_embeddings, *stretched])

    @property
    def activation_name(self) -> str:
        return self.hidden_act

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.activation_name]

    @property
    def routing(self) -> Routing | None:
        return None

    @property
    def narrowest_mlp(self) -> int:
        return self.intermediate_size

    @property
    def embedding_scale(self) -> float:
        return 1

    @property
    def residual_scale(self) -> float:
        return 1

    @property
    def attention_scale(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def attention_cap(self) -> float | None:
        return None

    @property
    def logit_scale(self) -> float:
        return 1

    @property
    def logit_cap(self) -> float | None:
        return None

    @property
    def windows(self) -> list[int | None]:
        """Each layer's sliding window."""
        return [None] * self.num_hidden_layers

    @property
    def ropes(self) -> list[RopeParameters | None]:
        """Each layer's RoPE."""
        return [self.read_rope(self.rope_scaling or self.rope_parameters)] * self.num_hidden_layers

    def read_rope(self, given: dict[str, Any] | None) -> RopeParameters:
        context, given = self.max_position_embeddings, given or {}
        fields = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor or 1,
        } | given
        if fields["rope_type"] in ("llama3", "yarn", "longrope"):
            key = "original_max_position_embeddings"
            fields[key] = self.original_max_position_embeddings or fields.get(key) or context
            if fields["rope_type"] == "yarn" and fields.get("factor", 1) is None:
                fields["factor"] = context / msgspec.convert(fields[key], Size)
        elif fields["rope_type"] == "dynamic":
            fields["original_max_position_embeddings"] = context
            fields["seq_len"] = max(self.max_model_len, context)
        rope = msgspec.convert(fields, RopeParameters)
        if rope.rope_type != "longrope" or not (original := rope.original_max_position_embeddings):
            return rope
        # It has one set of frequencies up to the original context, and one for all that is longer.
        seq_len = context if self.max_model_len > original else original
        return msgspec.structs.replace(
            rope, factor=rope.factor or context / original, seq_len=seq_len
        )

    def unsupported_layers(self) -> str | None:
        """Why the family's own layers cannot run it."""
        if self.activation_name not in ACTIVATIONS:
            return f"its activation is {self.activation_name}"
        for rope in filter(None, self.ropes):
            if rope.rope_type not in ROPE_TYPES:
                return f"its RoPE scaling is {rope.rope_type}"
            if rope.partial_rotary_factor != 1 and not self.rotates_partly:
                return f"its partial_rotary_factor is {rope.partial_rotary_factor}"
        return None

    def fingerprint_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FINGERPRINT_FIELDS}


class WindowedConfig(ModelConfig, frozen=True, kw_only=True):
    """For a family whose layers may have a sliding window."""

    sliding_window: Annotated[int, msgspec.Meta(ge=0)] | None = None
    layer_types: list[str] | None = None

    def __post_init__(self) -> None:
        if self.layer_types is not None and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError(f"`layer_types` needs an entry for {self.num_hidden_layers} layers")

    @property
    def window_size(self) -> int | None:
        return self.sliding_window or None

    def slides_by_default(self, layer: int) -> bool:
        """For a config that has no `layer_types`."""
        return True

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.slides_by_default(layer)
        return self.layer_types[layer] == SLIDING

    @property
    def windows(self) -> list[int | None]:
        layers = range(self.num_hidden_layers)
        return [self.window_size if self.slides(layer) else None for layer in layers]

    def unsupported_layers(self) -> str | None:
        if others := set(self.layer_types or ()) - {SLIDING, FULL}:
            return f"it has layers of the type {min(others)}"
        return super().unsupported_layers()
