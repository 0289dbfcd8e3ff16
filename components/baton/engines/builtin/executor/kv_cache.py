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
    """A block is one piece of memory, and so is any range of its heads: NIXL pays for each piece.

    A page is one head's keys, or its values, for one layer of one block.
    """

    def __init__(self, spec: KVCacheSpec, num_blocks: int, device: torch.device) -> None:
        self.spec = spec
        self.device = device
        shape = (spec.num_kv_heads, spec.num_layers, 2, spec.block_size, spec.head_size)
        data = torch.zeros(num_blocks, *shape, dtype=spec.dtype, device=device)
        self.blocks = data.view(num_blocks, -1)  # for those who move whole blocks
        self.layers = data.unbind(2)  # for kernels, each as a pointer to its first key
        block, head, _, value, position, _ = data.stride()
        self.strides = KVStrides(block, head, position, value)
        page_size = spec.block_size * spec.head_size
        layer_starts = [data.view(-1)[layer * 2 * page_size :] for layer in range(spec.num_layers)]
        self._pages = [start.view(-1, page_size) for start in layer_starts]
        self._vectors = [start.view(-1, spec.head_size) for start in layer_starts]
        self._pages_per_block = block // page_size
        # Layer 0's pages within a block, as [key_or_value, kv_head].
        heads = torch.arange(spec.num_kv_heads, device=device) * (head // page_size)
        self._page_offsets = torch.stack((heads, heads + 1))

    def write_indices(self, slot_mapping: torch.Tensor) -> torch.Tensor:
        """The argument of `write` for these slots, which is the same in every layer."""
        block_size, slots = self.spec.block_size, slot_mapping.long()[:, None]
        pages = slots // block_size * self._pages_per_block + self._page_offsets.flatten()
        return (pages * block_size + slots % block_size).flatten()

    def write(self, layer: int, indices: torch.Tensor, keys_and_values: torch.Tensor) -> None:
        """Store `[token, head, dim]`, where the keys' heads come before the values'."""
        self._vectors[layer].index_copy_(0, indices, keys_and_values.flatten(0, 1))

    def read_indices(self, block_tables: torch.Tensor) -> torch.Tensor:
        """The argument of `read` for `[sequence, block]`, which is the same in every layer."""
        first_pages = block_tables.long()[:, None] * self._pages_per_block
        return (first_pages + self._page_offsets.view(2, 1, -1, 1)).flatten()

    def read(self, layer: int, indices: torch.Tensor, num_seqs: int) -> tuple[torch.Tensor, ...]:
        """Copies of the keys and of the values, each as `[sequence, kv_head, position, dim]`."""
        pages = self._pages[layer].index_select(0, indices)
        return pages.view(2, num_seqs, self.spec.num_kv_heads, -1, self.spec.head_size).unbind()
