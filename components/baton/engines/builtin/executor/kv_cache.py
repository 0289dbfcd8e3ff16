"""The KV cache's memory. No other file knows how it is laid out."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

# Engines exchange raw blocks, so this is part of the fingerprint that they compare.
KV_LAYOUT = "block, kv_head, layer, key_or_value, position, dim"


@dataclass(frozen=True)
class KVCacheSpec:
    num_layers: int
    num_kv_heads: int
    head_size: int
    block_size: int
    dtype: torch.dtype

    @property
    def block_bytes(self) -> int:
        num_vectors = self.num_kv_heads * self.num_layers * 2 * self.block_size
        return num_vectors * self.head_size * self.dtype.itemsize


class KVStrides(NamedTuple):
    """In elements, for kernels. The elements of one key or value are contiguous."""

    block: int
    head: int
    position: int
    value: int  # from a key to its value


class KVCache:
    """A block is one piece of memory, and so is any range of its heads: NIXL pays for each."""

    def __init__(self, spec: KVCacheSpec, num_blocks: int, device: torch.device) -> None:
        self.spec = spec
        self.device = device
        shape = (spec.num_kv_heads, spec.num_layers, 2, spec.block_size, spec.head_size)
        data = torch.zeros(num_blocks, *shape, dtype=spec.dtype, device=device)
        self.blocks = data.view(num_blocks, -1)  # for those who move whole blocks
        self.layers = data.unbind(2)  # for kernels, each as a pointer to its first key
        block, head, _, value, position, _ = data.stride()
        self.strides = KVStrides(block, head, position, value)
