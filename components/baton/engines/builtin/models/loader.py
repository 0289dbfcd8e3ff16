"""The files that the built-in engine's options name."""

from pathlib import Path

import torch

from baton.engines.builtin.models.checkpoint import (
    Checkpoint,
    DummyCheckpoint,
    Part,
    SafetensorsCheckpoint,
)
from baton.engines.builtin.options import BuiltinOptions
from baton.runtime.hub import model_folder


def model_files(options: BuiltinOptions) -> Path:
    return model_folder(options.model, options.revision, weights=False)


def tokenizer_files(options: BuiltinOptions) -> Path:
    if options.tokenizer is None:
        return model_files(options)
    return model_folder(options.tokenizer, weights=False)


def open_checkpoint(
    options: BuiltinOptions, device: torch.device, dtype: torch.dtype, part: Part
) -> Checkpoint:
    if options.load_format == "dummy":
        return DummyCheckpoint(device, dtype)
    return SafetensorsCheckpoint(model_folder(options.model, options.revision), device, dtype, part)
