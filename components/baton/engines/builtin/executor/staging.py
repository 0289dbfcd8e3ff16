"""Copies between host and device that do not make the host wait."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch


def upload(values: npt.ArrayLike, dtype: type[np.generic], device: torch.device) -> torch.Tensor:
    return pinned_for(np.asarray(values, dtype), device).to(device, non_blocking=True)


def pinned_for(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """A host tensor that `device` can copy from later. PyTorch keeps it until the copy is done."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


class Download:
    """Copies that start now, behind all the work that is queued on the device."""

    def __init__(self, device: torch.device, *tensors: torch.Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._done = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def wait(self) -> list[list[Any]]:
        if self._done is not None:
            self._done.synchronize()
        return [tensor.tolist() for tensor in self._tensors]
