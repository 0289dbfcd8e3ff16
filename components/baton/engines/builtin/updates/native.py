"""Stages new weights for a native family, by building its parts as a start does."""

from pathlib import Path

import torch

from baton.engines.builtin.models.checkpoint import FolderCheckpoint
from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.models.decoder import Decoder
from baton.engines.builtin.models.loader import (
    EMBEDDINGS,
    OUTPUT_LAYER,
    decoder_fingerprint,
    decoder_parts,
    layer_rotaries,
)
from baton.engines.builtin.models.sharding import Sharding
from baton.engines.builtin.options import BuiltinOptions
from baton.engines.builtin.updates import checks
from baton.engines.builtin.updates.staging import StagedWeights

# With those of the fingerprint, these are all that a config says and the tensors' shapes do not.
_COMPARED_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "vocab_size",
    "logit_scale",
    "logit_cap",
    "has_fp8_weights",
    "vision_type",
    "is_native",
)


class _NewCheckpoint(FolderCheckpoint):
    def drop_tied_head(self) -> None:
        """A state dict has the one tensor under both of its names."""
        if self.has(EMBEDDINGS) and self.has(OUTPUT_LAYER):
            head, embeddings = self._unread.pop(OUTPUT_LAYER)(), self._unread[EMBEDDINGS]()
            pair = {OUTPUT_LAYER: head, EMBEDDINGS: embeddings}
            for name in reversed(pair):  # NaN would show only as a difference
                checks.require_finite(name, pair[name], self.dtype)
            checks.require_tied(pair)

    def close(self) -> None:
        checks.require_known(self._folder, self._unread)

    def _read(
        self, name: str, shape: tuple[int, ...] | None, dtypes: tuple[torch.dtype, ...]
    ) -> torch.Tensor:
        if not self.has(name):
            checks.refuse_missing(name, self._unread)
        tensor = self._unread.pop(name)()
        checks.require_type(name, tensor, dtypes)
        if shape is not None and tensor.shape != shape:
            checks.refuse_shape(name, tensor.shape, shape)
        checks.require_finite(name, tensor, self.dtype)
        return tensor


def stage_decoder(
    model: Decoder,
    options: BuiltinOptions,
    folder: Path,
    new_config: ModelConfig | None,
    staged: StagedWeights,
) -> str:
    """Return the new fingerprint.

    Each part is built on the model's device, because a CPU would round FP8's scales otherwise.
    """
    config = model.config
    if new_config is not None:
        checks.require_same_model(folder, _architecture(config), _architecture(new_config))
    checkpoint = _NewCheckpoint(
        folder, model.device, model.dtype, "whole" if config.vision_type is None else "language"
    )
    if model.is_tied:
        checkpoint.drop_tied_head()
    quantizes = options.quantization == "fp8" and not config.has_fp8_weights
    sharding = Sharding(config, model.ranks, options.expert_parallel_size)
    rotaries = layer_rotaries(config, torch.device("cpu"))
    parts = decoder_parts(sharding, checkpoint, model.backend, quantizes, model.kv_dtype, rotaries)
    staged.add(EMBEDDINGS, model.embed_tokens, next(parts))
    for index, layer in enumerate(model.layers):
        staged.add(f"model.layers.{index}", layer, next(parts))
    staged.add("model.norm", model.norm, next(parts))
    staged.add(OUTPUT_LAYER, model.lm_head, next(parts))
    checkpoint.close()
    return decoder_fingerprint(config, checkpoint, quantizes)


def _architecture(config: ModelConfig) -> dict[str, object]:
    return config.fingerprint_fields() | {name: getattr(config, name) for name in _COMPARED_FIELDS}
