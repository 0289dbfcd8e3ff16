"""One step's input to the model, packed into one array so that it takes one copy to the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch

from baton.engines.builtin.executor.staging import upload

NO_SLOT = -1  # a padding row, which stores nothing
_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not 16-byte aligned


class Span(NamedTuple):
    """Consecutive tokens of one sequence, whose first `start` tokens are in `blocks` already."""

    token_ids: Sequence[int]
    start: int
    blocks: Sequence[int]

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(frozen=True)
class Batch:
    """Spans of one token come first, and are called decode rows."""

    query_lens: Sequence[int]  # on the host, for each span
    token_ids: torch.Tensor  # for each token
    positions: torch.Tensor
    slots: torch.Tensor  # block * block size + offset
    cu_seqlens_q: torch.Tensor  # for each span, and one more for the end
    seq_lens: torch.Tensor  # for each span
    table_starts: torch.Tensor
    tables: torch.Tensor  # every span's blocks, end to end

    @classmethod
    def of(cls, spans: Sequence[Span], block_size: int, device: torch.device) -> Self:
        packed = upload(pack(spans, block_size), np.int32, device)
        return cls.view(packed, [len(span.token_ids) for span in spans])

    @classmethod
    def view(cls, packed: torch.Tensor, query_lens: Sequence[int]) -> Self:
        tokens, spans = sum(query_lens), len(query_lens)
        sections, offset = [], 0
        for size in (tokens, tokens, tokens, spans + 1, spans, spans):
            sections.append(packed[offset : offset + size])
            offset += size + -size % _ALIGNMENT
        return cls(query_lens, *sections, packed[offset:])  # type: ignore[call-arg]

    @property
    def decode_rows(self) -> int:
        lengths = self.query_lens
        return next((row for row, length in enumerate(lengths) if length > 1), len(lengths))


def pack(spans: Sequence[Span], block_size: int, padding: int = 0) -> npt.NDArray[np.int32]:
    """Lay spans out as `Batch.view` reads them, with `padding` idle decode rows after them."""
    token_ids: list[int] = []
    tables: list[int] = []
    table_starts = []
    for span in spans:
        token_ids += span.token_ids
        table_starts.append(len(tables))
        tables += span.blocks[: -(-span.end // block_size)]
    lengths = np.array([len(span.token_ids) for span in spans], np.int32)
    ends = np.array([span.end for span in spans], np.int32)
    positions = np.arange(len(token_ids)) + np.repeat(ends - lengths.cumsum(), lengths)
    table = np.array(tables, np.int32)
    table_index = np.repeat(np.array(table_starts, np.int32), lengths) + positions // block_size
    slots = table[table_index] * block_size + positions % block_size
    cu_seqlens_q = np.concatenate(([0], lengths.cumsum()))

    def padded(values: npt.ArrayLike, filler: int = 0) -> npt.NDArray[np.int32]:
        array = np.asarray(values, np.int32)
        size = len(array) + padding
        section = np.full(size + -size % _ALIGNMENT, filler, np.int32)
        section[: len(array)] = array
        return section

    per_token = (padded(token_ids), padded(positions), padded(slots, NO_SLOT))
    per_span = (padded(cu_seqlens_q), padded(ends), padded(table_starts))
    return np.concatenate((*per_token, *per_span, table))
