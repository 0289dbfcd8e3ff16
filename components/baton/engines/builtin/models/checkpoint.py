"""Where weights come from: Hugging Face safetensors, or seeded random numbers."""

import hashlib
import json
import math
import zlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from baton.contract import StartError

_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_FINGERPRINT_SAMPLES = 257
_TOWER_PREFIXES = ("model.vision_model.", "model.connector.")

Part = Literal["whole", "language", "tower"]  # a vision-language model has the last two


class Checkpoint(ABC):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._digest = hashlib.sha256()

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        stored = self._read(name, shape)
        flat = stored.view(-1)
        sample = flat[:: math.ceil(len(flat) / _FINGERPRINT_SAMPLES)]
        self._digest.update(sample.float().cpu().numpy().tobytes())
        # A copy, because the stored tensor may be a view of a file that can change under us.
        return stored.to(self.device, self.dtype, copy=True)

    def fingerprint(self, **fields: object) -> str:
        """A hash of `fields` and of samples of every tensor read so far, wherever it is stored."""
        encoded = msgspec.json.encode(fields, order="sorted")
        return hashlib.sha256(self._digest.digest() + encoded).hexdigest()[:12]

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def close(self) -> None:
        """Refuse a checkpoint that holds more than the model has read."""

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor: ...


class SafetensorsCheckpoint(Checkpoint):
    def __init__(
        self, folder: Path, device: torch.device, dtype: torch.dtype, part: Part = "whole"
    ) -> None:
        super().__init__(device, dtype)
        self._folder = folder
        self._unread: dict[str, tuple[Any, str]] = {}  # a file, and the tensor's name there
        for path in _weight_files(folder):
            try:
                file: Any = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise StartError(f"cannot read the weights in {path}: {error}") from None
            for stored in list(file.keys()):
                if (name := _name_within(part, stored)) is not None:
                    self._unread[name] = file, stored

    def has(self, name: str) -> bool:
        return name in self._unread

    def close(self) -> None:
        # Older checkpoints store the RoPE frequencies, which follow from the config.
        unknown = [name for name in self._unread if not name.endswith("rotary_emb.inv_freq")]
        self._unread.clear()
        if unknown:
            raise StartError(
                f"{self._folder} holds {len(unknown)} tensors that its config.json does not "
                f"account for, such as {unknown[0]}"
            )

    def _read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name not in self._unread:
            raise StartError(f"the weights in {self._folder} lack the tensor {name}")
        file, stored = self._unread.pop(name)
        tensor: torch.Tensor = file.get_tensor(stored)
        if tensor.dtype not in _FLOAT_TYPES:
            raise StartError(
                f"the weights in {self._folder} are quantized ({name} is {tensor.dtype}); "
                "use an unquantized copy"
            )
        if tensor.shape != shape:
            raise StartError(
                f"{name} in {self._folder} has the shape {tuple(tensor.shape)}, but config.json "
                f"implies {shape}"
            )
        return tensor


class DummyCheckpoint(Checkpoint):
    """Seeded by tensor name, so that workers on one kind of device get the same model."""

    def has(self, name: str) -> bool:
        return False

    def close(self) -> None:
        pass

    def _read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, device=self.device)
        if name.endswith("norm.weight"):
            return values.mul_(0.1).add_(1)
        return values.mul_(shape[-1] ** -0.5)


def _name_within(part: Part, name: str) -> str | None:
    """The language model's tensors get the names that they would have alone."""
    if part == "whole":
        return name
    if name.startswith(_TOWER_PREFIXES) != (part == "tower"):
        return None
    return name.replace("model.text_model.", "model.")


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise StartError(
            f"{folder} has neither {single.name} nor {index.name}; convert the weights to "
            "safetensors, or pass --load-format dummy for random ones"
        )
    try:
        return sorted(
            {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartError(f"{index} is not a safetensors index: {error!r}") from None
