"""The tensors in a folder's safetensors or `.bin` files, and which of them a model may leave."""

import functools
import logging
import pickle
import re
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from baton.contract import StartError
from baton.errors import BatonError
from baton.runtime.hub import read_model_json, weight_files

logger = logging.getLogger(__name__)

Read = Callable[[], torch.Tensor]

# Older checkpoints store RoPE's tables and causal masks, which follow from the config.
_BUFFER = re.compile(
    r"(rotary_emb\.(inv_freq|cos_cached|sin_cached)|\.(attn|attention)\.(masked_)?bias"
    r"|\.causal_mask|\.position_ids)$"
)
# Heads for training or for drafting, which no logit of the next token depends on.
_OTHER_HEAD = re.compile(r"(model\.)?(v_head|value_head|score|medusa_head|mtp|mtp_layers)\.")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_LFS_POINTER = b"version https://git-lfs"


def stored_tensors(folder: Path) -> dict[str, Read]:
    """For each tensor's name, a function that reads it."""
    try:
        paths = weight_files(folder)
    except BatonError as error:
        raise StartError(str(error)) from None
    tensors: dict[str, Read] = {}
    for path in paths:
        for name, read in _open(path).items():
            if name in tensors and not torch.equal(tensors[name](), read()):
                raise StartError(
                    f"{name} is in {path} and, with other values, in another shard; the shards "
                    "seem to come from different checkpoints, so save or download the model again"
                )
            tensors[name] = read
    return tensors


def refuse_unused(folder: Path, names: Collection[str]) -> None:
    """A tensor that the model has not read may be one without which its answers are wrong."""
    if unknown := unknown_tensors(folder, names):
        raise StartError(
            f"{folder} holds {len(unknown)} tensors that its config.json does not account for, "
            f"such as {unknown[0]}; use the config.json that was saved with these weights, or "
            "save them without those tensors"
        )
    if extra := sorted(name for name in names if not _BUFFER.search(name)):
        logger.info("Leaving out %d tensors of other heads, such as %s", len(extra), extra[0])


def unknown_tensors(folder: Path, unused: Collection[str]) -> list[str]:
    """Those that a model is not known to do without."""
    extra = sorted(name for name in unused if not _BUFFER.search(name))
    if not extra:
        return []
    drafting = _drafting_layers(read_model_json(folder / "config.json", required=False))

    def is_needless(name: str) -> bool:
        layer = _LAYER.match(name)
        return int(layer[1]) in drafting if layer else bool(_OTHER_HEAD.match(name))

    return [name for name in extra if not is_needless(name)]


def _drafting_layers(config: dict[str, Any]) -> range:
    """Layers for multi-token prediction are numbered on from the model's own."""
    first, count = config.get("num_hidden_layers"), config.get("num_nextn_predict_layers")
    return range(first, first + count) if type(first) is type(count) is int else range(0)


def _open(path: Path) -> dict[str, Read]:
    try:
        with path.open("rb") as start:
            if start.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise StartError(f"{path} is only a Git LFS pointer; run `git lfs pull` there")
        if path.suffix != ".safetensors":
            return _open_pickle(path)
        file: Any = safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise _unreadable(path, error) from None
    return {name: functools.partial(file.get_tensor, name) for name in list(file.keys())}


def _open_pickle(path: Path) -> dict[str, Read]:
    try:
        # The format from before PyTorch 1.6 is no zip file, and cannot be mapped.
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise StartError(
            f"{path} is damaged, or holds more than tensors, and loading that could run code; if "
            "you trust it, load it yourself and save the model with save_pretrained()"
        ) from None
    except Exception as error:  # a damaged pickle raises nearly anything
        raise _unreadable(path, error) from None
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise StartError(
            f"{path} is not a state dict of named tensors; save the model with save_pretrained()"
        )
    return {str(name): tensor.detach for name, tensor in state.items()}


def _unreadable(path: Path, error: Exception) -> StartError:
    cause = str(error).partition("\n")[0] or type(error).__name__
    return StartError(f"cannot read the weights in {path}: {cause}; download or copy them again")
