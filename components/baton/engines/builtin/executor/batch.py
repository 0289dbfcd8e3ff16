"""A step's input to the model, packed into one array so that it takes one copy to the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt
import torch

from baton.arithmetic import ceil_div
from baton.engines.builtin.core import ScheduledSequence
from baton.engines.builtin.executor.staging import upload

PAD_SLOT = -1  # marks a padding row, which stores nothing
_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not 16-byte aligned


@dataclass(frozen=True)
class Batch:
    """Sequences with one token come first, and are called decodes."""

    query_lens: Sequence[int]  # on the host, for each sequence
    token_ids: torch.Tensor  # for each token
    positions: torch.Tensor
    slot_mapping: torch.Tensor  # block * block size + offset
    cu_seqlens_q: torch.Tensor  # each sequence's first token, and the number of tokens
    seq_lens: torch.Tensor  # for each sequence, with the tokens that were cached
    block_table_starts: torch.Tensor
    block_tables: torch.Tensor  # every sequence's, end to end

    @classmethod
    def of(
        cls, sequences: Sequence[ScheduledSequence], block_size: int, device: torch.device
    ) -> Self:
        packed = upload(pack(sequences, block_size), np.int32, device)
        return cls.view(packed, [len(sequence.token_ids) for sequence in sequences])

    @classmethod
    def view(cls, packed: torch.Tensor, query_lens: Sequence[int]) -> Self:
        num_tokens, num_seqs = sum(query_lens), len(query_lens)
        sections, offset = [], 0
        for size in (num_tokens, num_tokens, num_tokens, num_seqs + 1, num_seqs, num_seqs):
            sections.append(packed[offset : offset + size])
            offset += _aligned(size)
        sections.append(packed[offset:])
        return cls(query_lens, *sections)

    @property
    def num_decodes(self) -> int:
        lengths = self.query_lens
        return next((row for row, length in enumerate(lengths) if length > 1), len(lengths))


def pack(
    sequences: Sequence[ScheduledSequence], block_size: int, padding: int = 0
) -> npt.NDArray[np.int32]:
    """Lay sequences out as `Batch.view` reads them, with `padding` idle decodes after them."""
    token_ids: list[int] = []
    tables: list[int] = []
    table_starts = []
    for sequence in sequences:
        token_ids += sequence.token_ids
        table_starts.append(len(tables))
        tables += sequence.block_table
    query_lens = np.array([len(sequence.token_ids) for sequence in sequences], np.int32)
    seq_lens = np.array([sequence.end for sequence in sequences], np.int32)
    positions = np.arange(len(token_ids)) + np.repeat(seq_lens - query_lens.cumsum(), query_lens)
    block_tables = np.array(tables, np.int32)
    table_index = np.repeat(np.array(table_starts, np.int32), query_lens) + positions // block_size
    slot_mapping = block_tables[table_index] * block_size + positions % block_size
    cu_seqlens_q = np.concatenate(([0], query_lens.cumsum()))

    def padded(values: npt.ArrayLike, filler: int = 0) -> npt.NDArray[np.int32]:
        array = np.asarray(values, np.int32)
        section = np.full(_aligned(len(array) + padding), filler, np.int32)
        section[: len(array)] = array
        return section

    per_token = (padded(token_ids), padded(positions), padded(slot_mapping, PAD_SLOT))
    per_sequence = (padded(cu_seqlens_q), padded(seq_lens), padded(table_starts))
    return np.concatenate((*per_token, *per_sequence, block_tables))


def _aligned(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT
