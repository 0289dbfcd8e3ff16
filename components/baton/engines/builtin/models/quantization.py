"""Tells from a model's configs how its weights are quantized, and refuses all schemes but FP8.

Three kinds of checkpoint store FP8: those of `transformers` (Qwen3's releases among them), of
compressed-tensors and of ModelOpt. They differ in their configs, and little in their tensors.
"""

from pathlib import Path
from typing import Any, Literal, NoReturn

import msgspec

from baton.engines.builtin.layers.fp8 import BLOCK_SIZE
from baton.engines.builtin.models.unsupported import UnsupportedModelError
from baton.runtime.hub import read_model_json
from baton.runtime.model_formats import quantization_config

# "fp8" has a scale for each tensor or each output. With "fp8-blocks", some are for square blocks.
WeightFormat = Literal["fp8", "fp8-blocks", "mxfp4"]

_MODELOPT_FORMATS: dict[str | None, WeightFormat | None] = {
    None: None,  # it has scales for the KV cache alone
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "fp8-blocks",
}


class _Transformers(msgspec.Struct):
    fmt: str = "e4m3"
    weight_block_size: list[int] | None = None


class _ModelOpt(msgspec.Struct):
    quant_algo: str | None = None
    kv_cache_quant_algo: str | None = None


class _Numbers(msgspec.Struct):
    """As compressed-tensors describes the weights of some layers, their inputs or the KV cache."""

    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    block_structure: list[int] | None = None


class _Group(msgspec.Struct):
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None


class _CompressedTensors(msgspec.Struct):
    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    kv_cache_scheme: _Numbers | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def weight_format(folder: Path, raw_config: dict[str, Any]) -> WeightFormat | None:
    given = quantization_config(raw_config)
    method = given.get("quant_method") if isinstance(given, dict) else None
    if method == "fp8":
        return _transformers_format(msgspec.convert(given, _Transformers))
    if method == "compressed-tensors":
        return _compressed_tensors_format(msgspec.convert(given, _CompressedTensors))
    if method == "mxfp4":
        return "mxfp4"
    # Older releases of ModelOpt leave config.json as it was.
    modelopt = read_model_json(folder / "hf_quant_config.json", required=False).get("quantization")
    if method == "modelopt" or modelopt:
        return _modelopt_format(msgspec.convert(modelopt or given, _ModelOpt))
    return refuse_scheme(method or given) if given else None


def refuse_scheme(scheme: object) -> NoReturn:
    raise UnsupportedModelError(
        f"its weights are quantized ({scheme}); use an unquantized copy, or one in FP8"
    )


def _transformers_format(config: _Transformers) -> WeightFormat:
    if config.fmt != "e4m3":
        refuse_scheme(f"fp8 as {config.fmt}")
    return "fp8" if config.weight_block_size is None else _blocks(config.weight_block_size)


def _modelopt_format(config: _ModelOpt) -> WeightFormat | None:
    algorithm = config.quant_algo and config.quant_algo.upper()
    if algorithm not in _MODELOPT_FORMATS:
        refuse_scheme(f"ModelOpt's {algorithm}")
    if (config.kv_cache_quant_algo or "FP8").upper() != "FP8":
        refuse_scheme(f"ModelOpt's {config.kv_cache_quant_algo} for the KV cache")
    return _MODELOPT_FORMATS[algorithm]


def _compressed_tensors_format(config: _CompressedTensors) -> WeightFormat | None:
    if (config.sparsity_config or {}).get("format", "dense") != "dense":
        refuse_scheme("compressed-tensors, sparse")
    if config.transform_config:
        refuse_scheme("compressed-tensors, with transforms")
    groups = (config.config_groups or {}).values()
    weights = [group.weights for group in groups if group.weights]
    inputs = [group.input_activations for group in groups]
    for numbers in filter(None, [*weights, *inputs, config.kv_cache_scheme]):
        if (numbers.type, numbers.num_bits, numbers.symmetric) != ("float", 8, True):
            kind = "" if numbers.symmetric else "asymmetric "
            refuse_scheme(f"compressed-tensors, {kind}{numbers.type}{numbers.num_bits}")
    formats = set(map(_strategy_format, weights))
    if formats and config.format == "dense":
        refuse_scheme("compressed-tensors, saved uncompressed")
    return "fp8-blocks" if "fp8-blocks" in formats else next(iter(formats), None)


def _strategy_format(weights: _Numbers) -> WeightFormat:
    if weights.strategy not in (None, "tensor", "channel", "block"):
        refuse_scheme(f"compressed-tensors, with scales by {weights.strategy}")
    return _blocks(weights.block_structure) if weights.strategy == "block" else "fp8"


def _blocks(size: list[int] | None) -> WeightFormat:
    if size != [BLOCK_SIZE, BLOCK_SIZE]:
        refuse_scheme(f"fp8 in blocks of {size}, not of {BLOCK_SIZE} by {BLOCK_SIZE}")
    return "fp8-blocks"
