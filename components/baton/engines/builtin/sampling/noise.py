"""Randomness that depends on (seed, choice, position) and nothing else.

The argmax of logits plus Gumbel noise is a sample of their softmax. Unlike a walk along the
cumulative distribution, it changes only if rounding reorders the two best tokens, so even another
device seldom changes a seeded answer. Each token's noise is a hash of the sample's key and the
token id, which gives the CPU and the GPU the same numbers.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from baton.engines.builtin.executor.staging import upload

NoiseKey = tuple[int, int]  # two signed 32-bit words


def noise_key(seed: int, choice: int, position: int) -> NoiseKey:
    identity = struct.pack("<3Q", seed % 2**64, choice, position)
    return struct.unpack("<2i", hashlib.blake2b(identity, digest_size=8).digest())


def add_gumbel_noise(scores: torch.Tensor, keys: Sequence[NoiseKey]) -> None:
    """Add each key's noise to its row of float32 `scores`, in place."""
    if scores.is_cuda:
        from baton.engines.builtin.kernels import gumbel  # imports Triton

        gumbel.add_gumbel_noise(scores, upload(keys, np.int32, scores.device))
        return
    token_ids = np.arange(scores.shape[1], dtype=np.uint32)
    for row, (low, high) in zip(
        scores.numpy(), np.array(keys, np.int32).view(np.uint32), strict=True
    ):
        bits = _mix_bits(_mix_bits(token_ids ^ low) ^ high)
        uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        row -= np.log(-np.log1p(-uniform))


def _mix_bits(bits: npt.NDArray[Any]) -> npt.NDArray[Any]:
    bits = (bits ^ (bits >> 16)) * np.uint32(0x21F0AAAD)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x735A2D97)
    return np.asarray(bits ^ (bits >> 15))
