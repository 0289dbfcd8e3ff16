"""Where weights come from: a Hugging Face folder, or seeded random numbers."""

import hashlib
import math
import re
import zlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Literal

import msgspec
import torch

from baton.contract import StartError
from baton.engines.builtin.layers.fp8 import FP8
from baton.engines.builtin.models.slices import Extent, selected, whole_shape
from baton.engines.builtin.models.weight_files import refuse_unused, stored_tensors

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_FINGERPRINT_SAMPLES = 257
_TOWER = re.compile(r"(model\.)?(vision_model|connector|vision_tower|multi_modal_projector)\.")
# How the names of a vision-language model's other tensors begin, and how they would alone.
_LANGUAGE_PREFIXES = {
    "model.text_model.": "model.",
    "model.language_model.model.": "model.",  # as transformers 5.5 saves Gemma 3
    "model.language_model.": "model.",
    "language_model.": "",
}

_Shape = tuple[int, ...] | None  # None is any
_Types = tuple[torch.dtype, ...]
Part = Literal["whole", "language", "tower"]  # a vision-language model has the last two


class Fingerprint:
    """A hash of samples of tensors, wherever they are stored."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def add(self, tensor: torch.Tensor) -> None:
        flat = tensor.reshape(-1)
        sample = flat[:: math.ceil(len(flat) / _FINGERPRINT_SAMPLES)]
        self._digest.update(sample.float().cpu().numpy().tobytes())

    def of(self, **fields: object) -> str:
        """Of `fields`, and of the tensors so far."""
        encoded = msgspec.json.encode(fields, order="sorted")
        return hashlib.sha256(self._digest.digest() + encoded).hexdigest()[:12]


class Checkpoint(ABC):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._fingerprint = Fingerprint()

    def tensor(self, name: str, *shape: Extent) -> torch.Tensor:
        return self._copy(self._read(name, whole_shape(shape), FLOAT_TYPES), self.dtype, shape)

    def tensor_or_fp8(self, name: str, *shape: Extent) -> torch.Tensor:
        stored = self._read(name, whole_shape(shape), (*FLOAT_TYPES, FP8))
        return self._copy(stored, FP8 if stored.dtype == FP8 else self.dtype, shape)

    def numbers(self, name: str) -> torch.Tensor:
        """A tensor of any shape, flattened and in float32."""
        return self._copy(self._read(name, None, FLOAT_TYPES), torch.float32).flatten()

    def packed(self, name: str, *shape: Extent) -> torch.Tensor:
        """The bytes of a quantized tensor."""
        return self._copy(self._read(name, whole_shape(shape), (torch.uint8,)), torch.uint8, shape)

    def fingerprint(self, **fields: object) -> str:
        """A hash of `fields` and of every tensor read so far."""
        return self._fingerprint.of(**fields)

    def _copy(
        self, stored: torch.Tensor, dtype: torch.dtype, shape: tuple[Extent, ...] = ()
    ) -> torch.Tensor:
        """The stored tensor may be a view of a file that can change under us."""
        self._fingerprint.add(stored)  # of the whole, so that it is the same for any rank's share
        share = selected(stored, shape)
        return share.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def close(self) -> None:
        """Refuse a checkpoint that holds more than the model has read."""

    @abstractmethod
    def _read(self, name: str, shape: _Shape, dtypes: _Types) -> torch.Tensor: ...


class FolderCheckpoint(Checkpoint):
    def __init__(
        self, folder: Path, device: torch.device, dtype: torch.dtype, part: Part = "whole"
    ) -> None:
        super().__init__(device, dtype)
        self._folder = folder
        self._unread = {
            name: read
            for stored, read in stored_tensors(folder).items()
            if (name := _name_within(part, stored)) is not None
        }

    def has(self, name: str) -> bool:
        return name in self._unread

    def close(self) -> None:
        unused = list(self._unread)
        self._unread.clear()
        refuse_unused(self._folder, unused)

    def _read(self, name: str, shape: _Shape, dtypes: _Types) -> torch.Tensor:
        if name not in self._unread:
            raise StartError(
                f"the weights in {self._folder} lack the tensor {name}; save the whole model, with "
                "its output layer, by save_pretrained()"
            )
        tensor = self._unread.pop(name)()
        if tensor.dtype not in dtypes:
            raise StartError(
                f"the weights in {self._folder} are quantized ({name} is {tensor.dtype}) in a way "
                "that its config.json does not describe; use an unquantized copy"
            )
        if shape is not None and tensor.shape != shape:
            raise StartError(
                f"{name} in {self._folder} has the shape {tuple(tensor.shape)}, but config.json "
                f"implies {shape}; use the config.json that was saved with these weights"
            )
        return tensor


class DummyCheckpoint(Checkpoint):
    """Seeded by tensor name, so that workers on one kind of device get the same model."""

    def has(self, name: str) -> bool:
        return False

    def close(self) -> None:
        pass

    def _read(self, name: str, shape: _Shape, dtypes: _Types) -> torch.Tensor:
        assert shape is not None
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, device=self.device)
        if name.endswith("norm.weight"):
            return values.mul_(0.1).add_(1)
        return values.mul_(shape[-1] ** -0.5)


def _name_within(part: Part, name: str) -> str | None:
    """The language model's tensors get the names that they would have alone."""
    if part == "whole":
        return name
    if bool(_TOWER.match(name)) != (part == "tower"):
        return None
    for prefix, alone in _LANGUAGE_PREFIXES.items():
        if name.startswith(prefix):
            return alone + name.removeprefix(prefix)
    return name
