"""A step's input to the model, packed into one array so that it takes one copy to the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from baton.arithmetic import ceil_div
from baton.engines.builtin.core import ScheduledSequence
from baton.engines.builtin.executor.attention_plan import split_keys, split_tiles, tile_queries
from baton.engines.builtin.executor.staging import upload

PAD_SLOT = -1  # marks a padding row, which stores nothing
_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not 16-byte aligned
_NONE = np.empty(0, np.int64)


class BatchShape(NamedTuple):
    """All that the sizes of a step's tensors and kernel launches depend on."""

    num_tokens: int
    num_decodes: int
    num_splits: int
    # The prefills are either all in whole tiles or all in split ones.
    num_query_tiles: int
    num_tile_splits: int = 0

    @property
    def has_prefills(self) -> bool:
        return self.num_query_tiles + self.num_tile_splits > 0

    def holds(self, other: "BatchShape") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))

    @property
    def section_sizes(self) -> tuple[int, ...]:
        """Those of a batch's tensors, in order, without the block tables."""
        per_token = (self.num_tokens,) * 3
        decodes = (self.num_decodes + 1, self.num_splits * 5)
        num_offsets = self.num_tokens + 1 if self.num_tile_splits else 0
        split_prefills = (num_offsets, self.num_tile_splits * 8)
        return (*per_token, *decodes, self.num_query_tiles * 4, *split_prefills)


@dataclass(frozen=True)
class Batch:
    """Sequences with one token come first, and are called decodes."""

    shape: BatchShape
    # On the host, for each sequence. A CUDA graph must not depend on them.
    query_lens: list[int]
    seq_lens: list[int]  # with the tokens that were cached
    block_table_starts: list[int]
    # For each token.
    token_ids: torch.Tensor
    positions: torch.Tensor
    slot_mapping: torch.Tensor  # block * block size + offset
    # The work of the attention kernels, as `attention_plan` describes it.
    cu_splits: torch.Tensor
    splits: torch.Tensor
    query_tiles: torch.Tensor
    cu_prefill_splits: torch.Tensor
    tile_splits: torch.Tensor
    block_tables: torch.Tensor  # every sequence's, end to end


class BatchBuilder:
    """A batch on the host. It can be padded to any shape that holds its own."""

    def __init__(
        self, sequences: Sequence[ScheduledSequence], block_size: int, exact: bool
    ) -> None:
        token_ids: list[int] = []
        tables: list[int] = []
        table_starts = []
        for sequence in sequences:
            token_ids += sequence.token_ids
            table_starts.append(len(tables))
            tables += sequence.block_table
        query_lens = [len(sequence.token_ids) for sequence in sequences]
        self._per_sequence = (query_lens, [sequence.end for sequence in sequences], table_starts)
        lens, ends, starts = (np.array(values, np.int64) for values in self._per_sequence)
        positions = np.arange(len(token_ids)) + np.repeat(ends - lens.cumsum(), lens)
        self._block_tables = np.array(tables, np.int32)
        blocks = self._block_tables[np.repeat(starts, lens) + positions // block_size]
        slot_mapping = blocks * block_size + positions % block_size

        num_decodes = next((row for row, size in enumerate(query_lens) if size > 1), len(lens))
        decodes, prefills = slice(num_decodes), slice(num_decodes, None)
        splits, cu_splits = split_keys(ends[decodes], starts[decodes], exact)
        tiles = tile_queries(num_decodes, lens[prefills], ends[prefills], starts[prefills])
        tile_splits = cu_prefill_splits = _NONE
        if (split := split_tiles(tiles, len(token_ids))) is not None:
            tiles, (tile_splits, cu_prefill_splits) = _NONE, split
        self.shape = BatchShape(
            len(token_ids), num_decodes, len(splits), len(tiles), len(tile_splits)
        )
        self._sections_and_fillers = (
            (np.array(token_ids), 0),
            (positions, 0),
            (slot_mapping, PAD_SLOT),
            (cu_splits, len(splits)),
            (splits.ravel(), 0),
            (tiles.ravel(), 0),
            (cu_prefill_splits, cu_prefill_splits[-1] if len(tile_splits) else 0),
            (tile_splits.ravel(), 0),
        )

    def pack(self, shape: BatchShape) -> npt.NDArray[np.int32]:
        parts = []
        for (values, filler), size in zip(
            self._sections_and_fillers, shape.section_sizes, strict=True
        ):
            parts.append(np.full(_aligned(size), filler, np.int32))
            parts[-1][: len(values)] = values
        return np.concatenate((*parts, self._block_tables))

    def view(self, packed: torch.Tensor, shape: BatchShape) -> Batch:
        sections, offset = [], 0
        for size in shape.section_sizes:
            sections.append(packed[offset : offset + size])
            offset += _aligned(size)
        sections.append(packed[offset:])
        return Batch(shape, *self._per_sequence, *sections)

    def upload(self, shape: BatchShape, device: torch.device) -> Batch:
        return self.view(upload(self.pack(shape), np.int32, device), shape)


def _aligned(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT
