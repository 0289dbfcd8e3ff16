"""Tells from a model's config and the names of its files in which format it has weights. Pure."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatch

from baton.errors import BatonError

# In the order in which `transformers` prefers them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# These leave out the second copy that some repositories keep.
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
_TOKENIZER_PATTERNS = ("tokenizer.json", "*.model", "*.tiktoken")


def weights_pattern(files: Collection[str]) -> str | None:
    """The files to download: those of one format."""
    return next((pattern for pattern in _WEIGHT_PATTERNS if _any_match(files, pattern)), None)


def lists_tokenizer(files: Collection[str]) -> bool:
    has_pair = "vocab.json" in files and "merges.txt" in files
    return has_pair or any(_any_match(files, pattern) for pattern in _TOKENIZER_PATTERNS)


def quantization_config(config: Mapping[str, object]) -> object:
    """Older releases of compressed-tensors wrote the second key, and MLX writes the third."""
    keys = ("quantization_config", "compression_config", "quantization")
    return next(filter(None, map(config.get, keys)), None)


def checkpoint_dtype(config: Mapping[str, object]) -> str:
    """Some quantized models, gpt-oss among them, name none. Their other weights are in bfloat16."""
    default = "bfloat16" if quantization_config(config) else "float32"
    return str(config.get("dtype") or config.get("torch_dtype") or default)


def refuse_other_formats(name: str, files: Collection[str]) -> None:
    """Refuse what people take for a model, but is not one that an engine loads."""
    if weights_pattern(files) is not None:
        return
    if "adapter_config.json" in files:
        raise BatonError(
            f"{name} is an adapter, such as a LoRA, and not a whole model. Merge it into its base "
            "model with PEFT's merge_and_unload(), save the result with its tokenizer, and serve "
            "that folder"
        )
    if _any_match(files, "*.gguf"):
        raise BatonError(
            f"{name} is in the GGUF format, which Baton does not load. Serve the Hugging Face "
            "model that it was made from, which its model card names as the base model"
        )


def require_weights(name: str, files: Collection[str]) -> None:
    refuse_other_formats(name, files)
    if not any(file in files for file in WEIGHT_FILES):
        raise BatonError(
            f"{name} has neither model.safetensors nor pytorch_model.bin, whole or with an index "
            "of shards; save the model with save_pretrained(), or pass --load-format dummy for "
            "random weights"
        )


def _any_match(files: Collection[str], pattern: str) -> bool:
    return any(fnmatch(file.lower(), pattern) for file in files)
