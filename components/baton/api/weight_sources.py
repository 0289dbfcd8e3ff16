"""What `LLM.update_weights` is given, as a folder, which every rank's process can read."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from baton.errors import BatonError
from baton.runtime.hub import model_folder

_SHARD_BYTES = 2**28  # about as much is in memory at a time
_EXPECTED = "update_weights takes a folder, a mapping of names to tensors, or (name, tensor) pairs"


@contextlib.contextmanager
def weights_folder(source: object) -> Iterator[Path]:
    if isinstance(source, str | os.PathLike):
        if not (name := os.fspath(source)):
            raise BatonError(f"{_EXPECTED}, not an empty name")
        yield model_folder(name)
        return
    pairs = source.items() if isinstance(source, Mapping) else source
    if not isinstance(pairs, Iterable):
        advice = "; pass its state_dict()" if hasattr(source, "state_dict") else ""
        raise BatonError(f"{_EXPECTED}, not a {type(source).__name__}{advice}")
    with tempfile.TemporaryDirectory(prefix="baton-weights-") as folder:
        _write(pairs, Path(folder))
        yield Path(folder)


def _write(pairs: Iterable[object], folder: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file  # imports torch

    files: dict[str, str] = {}
    for number, shard in enumerate(_shards(pairs)):
        file = f"model-{number:05}.safetensors"
        files |= dict.fromkeys(shard, file)
        try:
            save_file(shard, folder / file, {"format": "pt"})
        except (OSError, SafetensorError) as error:
            raise BatonError(
                f"update_weights cannot write the tensors to {folder.parent}: {error}; set TMPDIR "
                "to a folder with room for them"
            ) from None
    if not files:
        raise BatonError("update_weights got no tensors")
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _shards(pairs: Iterable[object]) -> Iterator[dict[str, Any]]:
    names: set[str] = set()
    shard: dict[str, Any] = {}
    size = 0
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise BatonError(f"{_EXPECTED}, but one item is a {type(pair).__name__}")
        name, tensor = pair
        if name in names:
            raise BatonError(f"update_weights got {name} twice")
        names.add(name)
        shard[name] = _host_copy(name, tensor)
        if (size := size + shard[name].nbytes) >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard


def _host_copy(name: str, tensor: object) -> Any:
    """It is made at once, since a generator may use one buffer for all of its tensors."""
    import numpy as np
    import torch

    if not isinstance(tensor, torch.Tensor | np.ndarray):
        raise BatonError(f"update_weights: {name} is a {type(tensor).__name__}, not a tensor")
    if hasattr(tensor, "full_tensor"):
        raise BatonError(f"update_weights: {name} is sharded; pass its full_tensor()")
    try:
        values = torch.from_numpy(tensor.copy()) if isinstance(tensor, np.ndarray) else tensor
        if values.is_complex() or values.is_quantized:
            raise TypeError(f"its type is {values.dtype}")
        dtype = torch.float32 if values.dtype == torch.float64 else values.dtype
        return torch.empty(values.shape, dtype=dtype, device="cpu").copy_(values.detach())
    except (RuntimeError, TypeError) as error:  # as for one that is sparse, or has no data
        raise BatonError(f"update_weights cannot read {name}: {error}") from None
